"""All that `EarlyStopping` remembers of one call to `fit`."""

import dataclasses
import math
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from kerasreg.callbacks.state.averaging import RunningAverage
from kerasreg.callbacks.state.contest import Candidate, Contest
from kerasreg.diagnosis.curves import Curves, loss_keys, read_curves


@dataclasses.dataclass
class Run:
    identity: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    epochs: list[int] = dataclasses.field(default_factory=list)
    logs: list[dict[str, float]] = dataclasses.field(default_factory=list)
    # Keras's own contest, on the logged value. Its winner is what we fall back on.
    by_logs: Contest = dataclasses.field(default_factory=Contest)
    # Ours, among averaged and calibrated weights too.
    by_score: Contest = dataclasses.field(default_factory=Contest)
    # How `by_score` was scored. None while only the logs count.
    method: str | None = None
    average: RunningAverage = dataclasses.field(default_factory=RunningAverage)
    # The curves that the criteria have seen, by key.
    losses: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # A checksum of each epoch's weights, kept only with a backup.
    checksums: list[int] = dataclasses.field(default_factory=list)
    # 1 where a lower monitor is better, -1 where a higher is; None until it is needed.
    sign: int | None = None
    has_logged_monitor: bool = False
    ramp_end: int = 0
    stop_reason: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def deciding(self) -> Contest:
        return self.by_score if self.method else self.by_logs

    @property
    def contests(self) -> list[Contest]:
        return [self.by_logs, self.by_score] if self.method else [self.by_logs]

    @property
    def best(self) -> Candidate:
        return self.deciding.best

    def record(self, epoch: int, logs: Mapping[str, Any]) -> None:
        if self.epochs and self.epochs[-1] == epoch:  # Run again after an interruption.
            del self.epochs[-1], self.logs[-1]
        self.epochs.append(int(epoch))
        self.logs.append({key: float(value) for key, value in logs.items() if _is_number(value)})

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            for logs in self.logs:
                logs.pop(key, None)

    def curves(self) -> Curves:
        rows = list(zip(self.epochs, self.logs))
        validated = [(epoch, logs) for epoch, logs in rows if "val_loss" in logs] or rows
        keys = dict.fromkeys(key for _, logs in validated for key in logs)
        columns = {key: [logs.get(key, math.nan) for _, logs in validated] for key in keys}
        if not any(key in columns for key in loss_keys(columns)):
            return Curves(np.array(self.epochs, dtype=int), None, None)
        return read_curves(
            columns, [epoch for epoch, _ in validated], with_penalties=self.ramp_end > 0
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)
