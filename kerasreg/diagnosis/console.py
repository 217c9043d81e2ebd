"""Reads the text that a run printed: Keras's progress bars, and `name: value` lines."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Iterable, Iterator

from kerasreg.diagnosis.log_columns import Table, from_rows, is_cut_off, several_runs
from kerasreg.diagnosis.printed_lines import PrintedLine, read_keras_lines, read_loop_lines

_COLOUR = re.compile(r"\x1b\[[\d;?]*+[A-Za-z]")
# A loop's own `print` lands right behind tqdm's bar.
_END_OF_BAR = re.compile(r"(?:\w/s|s/it|s/batch)\b[^\]\r\n]{0,300}+\]")
_WRAPPED_VALUE = re.compile(r"(?<=loss[:=]) *+\r?\n(?= *+-?\d++\.)", re.IGNORECASE)
_LAST_VALUE = re.compile(r"([A-Za-z_]++[:= ]++)(-?\d[\d.e+-]*+)\Z")
_HELD_OUT = ("val_", "test_")
_COUNTED_STEPS = "The text does not number its steps, so a step here is one validation."


@dataclasses.dataclass
class Round:
    """The lines of a stretch of training, and of the validation that follows it."""

    epoch: int | None
    # False where the epoch is only carried over from the round before.
    names_epoch: bool = False
    step: float | None = None
    training: list[PrintedLine] = dataclasses.field(default_factory=list)
    validation: list[PrintedLine] = dataclasses.field(default_factory=list)
    others: list[PrintedLine] = dataclasses.field(default_factory=list)
    trained_last: bool = False

    @property
    def clock(self) -> float | None:
        return self.step if self.epoch is None else self.epoch

    def add(self, line: PrintedLine) -> None:
        if line.trains:
            self.training.append(line)
        if line.validates:
            self.validation.append(line)
        if line.trains or line.validates:
            self.trained_last = not line.validates
        else:
            self.others.append(line)
        if line.step is not None and not (line.validates and line.is_batch):
            self.step = line.step

    def values(self) -> dict[str, float]:
        """A value for each name. A summary line outranks the batches that it sums up."""
        summaries: dict[str, list[float]] = collections.defaultdict(list)
        batches: dict[str, list[float]] = collections.defaultdict(list)
        for line in (*self.training, *self.validation, *self.others):
            for name, value in line.values.items():
                (batches if line.is_batch else summaries)[name].append(value)
        # A second validation with no training before it is an evaluation after the run.
        return {name: _mean(values) for name, values in batches.items()} | {
            name: values[0] if name.startswith(_HELD_OUT) else _mean(values)
            for name, values in summaries.items()
        }


def read_console(texts: Iterable[str]) -> Table | None:
    """The last run that `texts` show, if any. Each text is the output of a program or a cell."""
    runs: list[list[Round]] = []
    for text in texts:
        for index, current in enumerate(_rounds(_read_lines(text))):
            if not runs or _starts_run(current, runs[-1], is_new_text=index == 0):
                runs.append([])
            runs[-1].append(current)
    # A lone loss with no epoch is an evaluation, or a setting.
    runs = [run for run in runs if len(run) > 1 or run[0].epoch is not None]
    if not runs:
        return None
    validated = [run for run in runs if any(current.validation for current in run)]
    run = (validated or runs)[-1]
    table = _as_table(run)
    if len(runs) == 1:
        return table
    which = "last" if run is runs[-1] else "last with a validation loss"
    return table._replace(notes=(several_runs(len(runs), which), *table.notes))


def _read_lines(text: str) -> list[PrintedLine]:
    text = _without_cut_number(_COLOUR.sub("", text))
    lines = re.split(r"[\r\n\x08]+", text)
    of_keras = read_keras_lines(lines)
    if any(line.validates for line in of_keras):
        return of_keras
    text = _WRAPPED_VALUE.sub(" ", _END_OF_BAR.sub("\\g<0>\n", text))
    of_loop = read_loop_lines(re.split(r"[\r\n\x08]+", text))
    return of_loop if not of_keras or sum(line.validates for line in of_loop) > 1 else of_keras


def _without_cut_number(text: str) -> str:
    """A run that was killed may stop in the middle of a number."""
    last = _LAST_VALUE.search(text.rstrip("\r\n")[-80:])
    if last is None:
        return text
    earlier = re.findall(rf"(?<!\w){re.escape(last[1])}(-?\d[\d.e+-]*+)", text)[:-1]
    if is_cut_off(last[2], earlier, ends_line=text.endswith(("\r", "\n"))):
        return text.rstrip("\r\n").removesuffix(last[2])
    return text


def _rounds(lines: list[PrintedLine]) -> Iterator[Round]:
    is_one_sided = not (any(x.trains for x in lines) and any(x.validates for x in lines))
    current = Round(None)
    for line in lines:
        epoch = current.epoch if line.epoch is None else math.ceil(line.epoch)
        has_loss = line.trains or line.validates
        # Some loops name an epoch only after its batches.
        names_it_late = has_loss and not current.names_epoch and not current.validation
        if line.is_redrawn and epoch == current.epoch and epoch is not None:
            current = Round(epoch)
        elif (
            (epoch != current.epoch and not names_it_late)
            or (has_loss and is_one_sided and epoch is None)
            or _follows_validation(line, current)
        ):
            if current.training or current.validation:
                yield current
            current = Round(epoch)
        current.epoch = epoch
        current.names_epoch |= line.epoch is not None
        current.add(line)
    if current.training or current.validation:
        yield current


def _follows_validation(line: PrintedLine, current: Round) -> bool:
    """Whether `line` belongs to the round after `current`, though the epoch is the same."""
    if not current.validation:
        return False
    if line.trains and (current.training or line.validates):
        return True
    if not line.validates:
        return False
    last = current.validation[-1]
    is_later = line.epoch not in (None, last.epoch) or line.step not in (None, last.step)
    is_same_set = not line.values.keys().isdisjoint(last.values)
    return current.trained_last or (is_later and is_same_set and not line.is_batch)


def _starts_run(current: Round, run: list[Round], is_new_text: bool) -> bool:
    """Whether the count starts again. One that only steps back is a resume."""
    first, last = run[0], run[-1]
    if (current.epoch is None) != (last.epoch is None):
        return True
    if current.clock is None or first.clock is None or last.clock is None:
        return is_new_text
    is_early = current.clock <= max(first.clock, 1, last.clock / 4)
    return is_early and (is_new_text or current.clock < last.clock)


def _as_table(run: list[Round]) -> Table:
    run = _without_extra_validations(run)
    validated = [current for current in run if current.validation] or run
    steps = [current.step for current in validated if current.step is not None]
    has_steps = len(steps) == len(validated) and all(a < b for a, b in itertools.pairwise(steps))
    has_epochs = run[0].epoch is not None
    epochs = 1 + sum(a.epoch != b.epoch for a, b in itertools.pairwise(validated))
    by_step = len(validated) >= max(1.5 * epochs, epochs + 2) if has_epochs else has_steps
    if by_step:
        # Training after the last validation shows whether the run broke down.
        run = validated if run[-1] is validated[-1] else [*validated, run[-1]]
    elif has_epochs:
        run = [_pick(list(same)) for _, same in itertools.groupby(run, lambda x: x.epoch)]
    rows = [current.values() for current in run]
    is_keras = all(line.is_keras for current in run for line in current.training)
    _name_lone_losses(rows)
    if not has_steps:
        steps = list(range(1, len(validated) + 1))
    for index, (row, current) in enumerate(zip(rows, run)):
        if current.epoch is not None:
            row["epoch"] = current.epoch
        if by_step:
            row["step"] = steps[index] if index < len(steps) else steps[-1] + 1
    return from_rows(rows)._replace(
        nan_may_be_blank=False,
        first_epoch=int(all(current.epoch != 0 for current in run)),
        from_keras=is_keras and any(current.training for current in run),
        notes=(_COUNTED_STEPS,) if by_step and not has_steps else (),
    )


def _without_extra_validations(run: list[Round]) -> list[Round]:
    """Drops a validation before any training, and batches that a summary line repeats."""
    if len(run) > 1 and run[0].clock == 0 and not run[0].training:
        run = run[1:]
    summed_up = [any(not line.is_batch for line in current.validation) for current in run]
    if 3 * sum(summed_up) < sum(bool(current.validation) for current in run):
        return run
    return [current for current, keep in zip(run, summed_up) if keep or not current.validation]


def _pick(same_epoch: list[Round]) -> Round:
    """The round that stands for an epoch. An epoch that was run again counts the later time."""
    validated = [current for current in same_epoch if current.validation]
    named = [current for current in validated if current.names_epoch]
    return named[-1] if named else (validated or same_epoch)[0]


def _name_lone_losses(rows: list[dict[str, float]]) -> None:
    """A set's only loss is its loss, whatever word stands before it, as in `mse_loss`."""
    losses = {name for row in rows for name in row if name.endswith("loss")}
    for prefix in ("train_", *_HELD_OUT):
        own = [name for name in losses if name.startswith(prefix)]
        for row in rows if len(own) == 1 else []:
            if own[0] in row:
                row[f"{prefix}loss"] = row.pop(own[0])


def _mean(values: list[float]) -> float:
    """The mean of the finite values, unless they end dead: not finite, or at exactly zero."""
    if not math.isfinite(values[-1]) or not any(values[-2:]):
        return values[-1]
    finite = [value for value in values if math.isfinite(value)]
    return finite[0] if len(set(finite)) == 1 else sum(finite) / len(finite)
