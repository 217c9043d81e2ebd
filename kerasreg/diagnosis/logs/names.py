"""Finds the columns that matter, whatever they are called, and gives them Keras's names."""

import re
from collections.abc import Iterable, Sequence

from kerasreg.diagnosis.curves import PENALTY_FREE, score_key
from kerasreg.diagnosis.logs.cells import Column, is_filled

_SIDES = {
    **dict.fromkeys(("train", "training", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_COUNTERS = {
    **dict.fromkeys(("epoch", "epochs"), "epoch"),
    **dict.fromkeys(("step", "steps", "global_step", "iter", "iteration"), "step"),
    **dict.fromkeys(("", "index", "unnamed_0"), "index"),
}
# Words that leave a metric what it is, by how much a column that has them is preferred.
_QUALIFIERS = {"epoch": 1, "avg": -1, "average": -1, "mean": -1, "total": -1, "step": -2}
_KEPT = ("epoch", "step", "index", "loss", "val_loss", "penalty", "learning_rate", *PENALTY_FREE)


def words(name: object) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()
    text = re.sub(r"(val|valid|train|test)(?=loss|acc)", r"\1 ", text).replace("losses", "loss")
    return re.findall(r"[^\W_]+", text)


def side_of(name: object) -> str | None:
    """`"train"`, `"val"` or `"test"`, if the name says which data it is about."""
    return next((_SIDES[word] for word in words(name) if word in _SIDES), None)


def is_loss(name: object) -> bool:
    return "loss" in words(name)


def choose_columns(table: Sequence[Column]) -> tuple[dict[str, Column], list[str]]:
    """The columns that a diagnosis reads, and notes on any choice that the user should know."""
    ranked: dict[str, list[tuple[int, Column]]] = {}
    for column in table:
        key, rank = _standard_name(column.name)
        ranked.setdefault(key, []).append((rank, column))
    columns = {key: _preferred(key, rivals) for key, rivals in ranked.items()}
    notes = []
    # Many logs call validation "test". One test at the end of a run is no curve.
    is_tested = "test_loss" in columns and is_filled(columns["test_loss"].cells).sum() > 1
    if is_tested and not any(key.startswith("val_") and is_loss(key) for key in columns):
        columns = {re.sub("^test_", "val_", key): column for key, column in columns.items()}
        notes.append(f"{columns['val_loss'].name!r} is read as the validation loss.")
    _adopt_lone_loss(columns)
    if "loss" not in columns and "val_loss" not in columns:
        found = _listed(column.name for column in table)
        raise ValueError(f"The history has neither 'loss' nor 'val_loss'. Keys: {found}")
    score = score_key(columns)
    kept = _KEPT if score is None else (*_KEPT, score, score.removeprefix("val_"))
    return {key: columns[key] for key in kept if key in columns}, notes


def _standard_name(name: str) -> tuple[str, int]:
    """Keras's name for a column, and its rank among those that come to the same name."""
    parts = words(name)
    whole = "_".join(parts)
    if whole in _COUNTERS:
        return _COUNTERS[whole], 0
    side = side_of(name)
    if side != "val" and ("lr" in parts or "learning_rate" in whole):
        return "learning_rate", -len(parts)
    if side is not None:
        parts.remove(next(word for word in parts if word in _SIDES))
    rank = 2 * sum(_QUALIFIERS.get(word, 0) for word in parts) + (side is not None)
    metric = "_".join(word for word in parts if word not in _QUALIFIERS)
    if side in ("val", "test") or whole == "train_data_loss":
        return f"{side}_{metric}", rank
    return metric or whole, rank


def _preferred(key: str, rivals: list[tuple[int, Column]]) -> Column:
    highest = max(rank for rank, _ in rivals)
    first, *others = [column for rank, column in rivals if rank == highest]
    if key in ("loss", "val_loss"):
        for other in others:
            if list(map(str, other.cells)) != list(map(str, first.cells)):
                raise _several_losses([first, other])
    return first


def _adopt_lone_loss(columns: dict[str, Column]) -> None:
    """A loss of another name, such as `val_ctc_loss`, will do where it has no rival."""
    if "val_loss" in columns:
        return
    losses = [key for key in columns if is_loss(key)]
    found = [key for key in losses if key.startswith("val_")]
    if not found and "loss" not in columns:
        found = losses
    if len(found) > 1:
        raise _several_losses([columns[key] for key in found])
    for key in found:
        if key.startswith("val_"):
            columns["val_loss"] = columns[key]
        if key.removeprefix("val_") in columns:
            columns["loss"] = columns[key.removeprefix("val_")]


def _several_losses(columns: list[Column]) -> ValueError:
    return ValueError(
        f"The log has several losses, {_listed(column.name for column in columns)}, perhaps of "
        "several models. Keep one pair, and name it 'loss' and 'val_loss'."
    )


def _listed(names: Iterable[str]) -> str:
    text = str(list(names))
    return text if len(text) <= 300 else text[:300] + "..."
