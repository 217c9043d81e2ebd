"""Writes api.md from the docstrings. Run it after changing one; a test checks that you did."""

import dataclasses
import inspect
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import kerasreg


def exports() -> Iterator[tuple[str, Any]]:
    for name in kerasreg.__all__:
        item = getattr(kerasreg, name)
        if inspect.ismodule(item):
            yield from ((f"{name}.{inner}", getattr(item, inner)) for inner in item.__all__)
        else:
            yield name, item


def signature(item: Any) -> str:
    function = item.__init__ if inspect.isclass(item) else item
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def markdown(docstring: str) -> str:
    """Turns the `Args` and `Attributes` sections into lists."""
    text = re.sub(r"^(Args|Attributes):$", r"**\1**\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^    ([\w*]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^        ", "  ", text, flags=re.MULTILINE)


def entry(name: str, item: Any) -> str:
    is_result = dataclasses.is_dataclass(item) and not name.startswith("criteria.")
    parts = [f"## {name}", *([] if is_result else [f"`kerasreg.{name}{signature(item)}`"])]
    parts.append(markdown(inspect.getdoc(item) or ""))
    for method in ("restore", "plot", "to_dict", "interval", "label_sets"):
        if method in vars(item):
            function = getattr(item, method)
            parts.append(f"`.{method}{signature(function)}`: {inspect.getdoc(function)}")
    return "\n\n".join(parts)


def render() -> str:
    head = "# API reference\n\nBuilt from the docstrings by `python docs/build_api.py`."
    return "\n\n".join([head, *(entry(name, item) for name, item in exports())]) + "\n"


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(render())
