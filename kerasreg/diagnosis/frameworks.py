"""What the logs of Hugging Face, Ultralytics and fastai mean by their columns."""

import math
import re
from collections.abc import Container
from typing import Any

import numpy as np

from kerasreg.diagnosis.curves import score_key
from kerasreg.diagnosis.log_columns import Column, Table, is_filled, read_numbers, side_of, words

# The least cross-entropy that probabilities can reach when they are taken for logits.
_SOFTMAX_TWICE = math.log(1 + 1 / math.e) - 1e-3
_NOT_COMPARABLE = (
    "Training loss is left out. Older Ultralytics classifiers apply softmax twice in validation, "
    "so the two losses cannot be compared."
)


def translate(table: Table) -> Table:
    """The table with a framework's habits undone. Any other table is returned as it is."""
    names = ["_".join(words(column.name)) for column in table.columns]
    if {"eval_runtime", "train_runtime"} & set(names) or {"eval_loss", "grad_norm"} <= set(names):
        return table._replace(columns=_without_summaries(table.columns), first_epoch=1)
    if any(re.match(r"metrics_(m_?ap|accuracy_top1)", name) for name in names):
        return _ultralytics(table)
    if {name for name in names if side_of(name)} == {"train_loss", "valid_loss"}:
        # fastai measures its metrics on the validation set alone.
        columns = [
            Column(f"val_{name}", cells) if score_key([f"val_{name}"]) else Column(name, cells)
            for name, cells in table.columns
        ]
        return table._replace(columns=columns, from_keras=False)
    return table


def _without_summaries(columns: list[Column]) -> list[Column]:
    """Hugging Face ends a run with a summary, whose `train_loss` is the whole run's mean.

    An evaluation after it may be of the best checkpoint, or of test data, and is left out too.
    """
    cells = dict(columns)
    if "train_runtime" not in cells:
        return columns
    summaries = np.flatnonzero(is_filled(cells["train_runtime"]))
    end = int(summaries[-1]) if len(summaries) else None
    trains_on = "loss" in cells and is_filled(cells["loss"][end:]).any()
    has_evaluated = "eval_loss" in cells and is_filled(cells["eval_loss"][:end]).any()
    if trains_on or not has_evaluated:
        end = None
    return [Column(name, values[:end]) for name, values in columns if name != "train_loss"]


def _ultralytics(table: Table) -> Table:
    """The loss is the sum of the parts that both sets have. The metrics are of validation."""
    named = {"_".join(words(column.name)): column for column in table.columns}
    parts = [name[6:] for name in named if name.startswith("train_") and f"val_{name[6:]}" in named]
    if not parts:
        return table._replace(from_keras=False)
    sound = [part for part in parts if not _overflows(named[f"train_{part}"], named[f"val_{part}"])]
    if sound and sound != parts:
        note = f"Only {' + '.join(sound)} is judged: the rest overflows in validation."
        parts, table = sound, table._replace(notes=(*table.notes, note))
    train, val = (_total([named[f"{side}_{part}"] for part in parts]) for side in ("train", "val"))
    # Epochs without validation are written as zeros.
    columns = {"loss": train, "val_loss": [None if loss == 0 else loss for loss in val]}
    for key, pattern in (
        ("epoch", "epoch"),
        ("step", "step"),
        ("learning_rate", "(x_)?lr.*"),
        ("val_map", "metrics_m_?ap.*95.*"),
        ("val_accuracy", "metrics_accuracy_top1"),
    ):
        if found := [column for name, column in named.items() if re.fullmatch(pattern, name)]:
            columns[key] = found[0].cells
    if "val_accuracy" in columns and _has_softmax_twice(val, columns["val_accuracy"], named):
        del columns["loss"]
        table = table._replace(notes=(*table.notes, _NOT_COMPARABLE))
    return table._replace(columns=list(map(Column, columns, columns.values())), from_keras=False)


def _has_softmax_twice(losses: list[float | None], accuracy: Any, names: Container[str]) -> bool:
    """Whether a classifier's validation loss is one of Ultralytics up to 8.3.38."""
    least = min((loss for loss in losses if loss), default=0)
    errors = 1 - read_numbers(Column("accuracy", accuracy)).filled(0).max(initial=0)
    # Only the last of those releases log the time. There, the loss is too high for its errors.
    return least >= _SOFTMAX_TWICE and ("time" not in names or least > 8 * errors)


def _overflows(train: Column, val: Column) -> bool:
    """Whether a part of the loss ends infinite in validation alone, as it can in half precision."""
    ends = [read_numbers(column).compressed()[-1:] for column in (train, val)]
    return bool(np.isfinite(ends[0]).any() and np.isinf(ends[1]).any())


def _total(parts: list[Column]) -> list[float | None]:
    if len({len(part.cells) for part in parts}) > 1:
        raise ValueError(f"The parts of the loss differ in length: {[p.name for p in parts]}")
    numbers = [read_numbers(part) for part in parts]
    return sum(numbers[1:], numbers[0]).tolist()
