"""A table's columns: their values, names and groups."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from kerasreg._core import checks
from kerasreg._core.batches import as_batch, to_dense


@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns of `x`: their `names`, or else positions, and each one's group number."""

    names: list[Any]
    group_of: np.ndarray

    @classmethod
    def of(cls, x: Any, groups: Any) -> Columns:
        if len(getattr(x, "shape", ())) != 2:
            raise ValueError(
                "`select_features` needs one table of numbers, as an array or a data frame of "
                f"shape (rows, columns). Received: x={getattr(x, 'shape', type(x))}"
            )
        names = list(getattr(x, "columns", range(x.shape[1])))
        return cls(names, _group_numbers(names, groups))

    @property
    def group_sizes(self) -> np.ndarray:
        return np.bincount(self.group_of)

    def read(self, argument: str, x: Any) -> np.ndarray:
        """The table as floats, with a data frame's columns in the order of `names`."""
        if hasattr(x, "columns"):
            x = self._frame(argument, x)
        values = to_dense(as_batch(argument, (x,)).x)
        if getattr(values, "shape", ())[1:] != (len(self.names),):
            raise ValueError(f"`{argument}` must be a table of {len(self.names)} columns.")
        values = values.astype(keras.config.floatx())
        unfilled = [name for name, ok in zip(self.names, np.isfinite(values).all(axis=0)) if not ok]
        if unfilled:
            raise ValueError(
                f"`{argument}` has missing or infinite values in the columns {unfilled}. "
                "Fill them in first."
            )
        return values

    def _frame(self, argument: str, frame: Any) -> np.ndarray:
        has_names = self.names != list(range(len(self.names)))
        if has_names and list(frame.columns) != self.names:
            missing = [name for name in self.names if name not in frame.columns]
            if missing:
                raise ValueError(f"`{argument}` lacks the columns {missing}.")
            frame = frame[self.names]
        kinds = frame.infer_objects().dtypes.items()
        others = [name for name, dtype in kinds if dtype.kind not in "biuf"]
        if others:
            raise ValueError(
                f"The columns {others} of `{argument}` are not numbers. Encode them, as "
                "`pandas.get_dummies` does, and name each one's new columns in `groups`."
            )
        return frame.to_numpy("float64", na_value=np.nan)


def _group_numbers(names: list[Any], groups: Any) -> np.ndarray:
    groups = (
        [] if groups is None else list(groups.values() if isinstance(groups, Mapping) else groups)
    )
    if groups and all(map(np.isscalar, groups)):
        if len(groups) != len(names):
            raise checks.invalid("groups", "lists of columns, or a label for each column", groups)
        return np.unique(groups, return_inverse=True)[1]
    # Each column is known by the first of its group.
    leaders = np.arange(len(names))
    grouped: set[int] = set()
    for group in groups:
        places = _places(names, [group] if np.isscalar(group) else list(group))
        if shared := grouped.intersection(places):
            raise ValueError(f"Column {names[min(shared)]!r} is in two of the `groups`.")
        grouped.update(places)
        leaders[places] = min(places, default=0)
    return np.unique(leaders, return_inverse=True)[1]


def _places(names: list[Any], group: Sequence[Any]) -> list[int]:
    for column in group:
        if column not in names and column not in range(len(names)):
            raise ValueError(f"`groups` names {column!r}, which is not a column of `x`.")
    return [names.index(column) if column in names else int(column) for column in group]
