"""Writes local files so that a crash leaves either the old one or the new."""

import contextlib
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator

from kerasreg._core import checks

PARTIAL_PREFIX = "kerasreg-partial-"


def local_path(name: str, path: str | os.PathLike[str] | None) -> str | None:
    if path is None:
        return None
    # One slash, because `pathlib` has merged the two.
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise checks.invalid(name, "a local path, where a file can be replaced atomically", path)
    return os.fspath(path)


@contextlib.contextmanager
def replacing(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a path to write to, with the same name, and then moves that file into place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=PARTIAL_PREFIX) as folder:
        partial = pathlib.Path(folder) / path.name
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
