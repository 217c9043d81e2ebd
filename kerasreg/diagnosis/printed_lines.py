"""Finds the epoch, the step and the named values in each line that a run printed."""

import dataclasses
import functools
import re

from kerasreg.diagnosis.log_columns import side_of, words

_KERAS_EPOCH = re.compile(r"Epoch (\d{1,9})/(\d{1,9})")
# The time taken, after which Keras prints its values. Keras 2's unfinished bars give an ETA.
_KERAS_TIME = re.compile(r"(?<!ETA:)(?:^| )\d++s(?= \d| -| ?$)")
_KERAS_BATCHES = re.compile(r"\d/(\d++) ")
_KERAS_NUMBER = re.compile(r"-?(?:\d++\.\d{4}(?:e[-+]\d\d)?|nan|inf)")
_MOST_WRAPPED_LINES = 20

_TOKEN = re.compile(
    r"""
    (?<![\w.])(?P<number>-?(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,4}(?!\d)|\d++)(?:\.\d*+)?|\.\d++)
        (?:e[-+]?\d++)?|-?(?:nan|inf)\b)
        (?:\ ?/\ *+(?P<total>\d++)(?!\.\d))?(?P<percent>\ ?%)?(?P<decimals>,\d)?
    | (?P<word>[^\W\d][\w@]*+)
    | [,;|] | \](?=\ ?[^\W\d])
    """,
    re.VERBOSE | re.IGNORECASE,
)
_OF_INTEREST = re.compile(r"loss|epoch|acc|auc|step|iter|train|val|test", re.IGNORECASE)
_GLUED_EPOCH = re.compile(r"(?<=epoch)(?=\d)", re.IGNORECASE)
# Words of a line that repeats an earlier value, or sums up the run.
_REMARK = re.compile(
    r"(?<![a-z])(best|final|lowest|minimum|sav(ed|ing)|restor|load(ed|ing)|stopp|train_runtime)",
    re.IGNORECASE,
)
_FIRST_VALUE = re.compile(r"(loss|epoch|step|iter)\W{0,9}\d", re.IGNORECASE)
_LOSS_VALUE = re.compile(r"loss\W{0,9}\d", re.IGNORECASE)
_HEADING_ENDS = (":", "...", "…", "--", "==")
_ENDED = re.compile(r"done|complete|finish|took|\bend", re.IGNORECASE)
_STEP_WORDS = {"step", "steps", "iter", "iters", "iteration", "batch"}
_NOT_COUNTS = {"per", "num", "n", "max", "total", "warmup", "best", "start", "logging", "save"}
_NOT_CURRENT = {"best", "min", "lowest", "max", "final", "previous", "prev", "std"}
_FILLERS = {
    *("avg", "average", "mean", "total", "epoch", "running", "current", "batch", "step", "set"),
    *("is", "of", "on", "at", "the", "for", "after", "in", "data", "value", "score", "info"),
    *("tensor", "tf", "np", "array", "float32", "float64"),
}
_METRICS = {
    "loss": "loss",
    **dict.fromkeys(("acc", "accuracy", "acc1"), "accuracy"),
    **dict.fromkeys(("auc", "auroc"), "auc"),
    **{name: name for name in ("mae", "mse", "rmse")},
}
_OF_OPTIMIZER = {"lr": "learning_rate", "learning rate": "learning_rate", "grad norm": "grad_norm"}


@dataclasses.dataclass
class PrintedLine:
    """What one line says. Names start with `train_`, `val_` or `test_`, unless they are Keras's."""

    values: dict[str, float] = dataclasses.field(default_factory=dict)
    epoch: float | None = None
    step: float | None = None
    # The 3 of `batch 3` or of `3/50`.
    batch: float | None = None
    # Whether the line replaces what was printed earlier in its epoch.
    is_redrawn: bool = False
    is_keras: bool = False

    @property
    def is_batch(self) -> bool:
        return self.batch is not None

    @functools.cached_property
    def trains(self) -> bool:
        return any(n.endswith("loss") and not n.startswith(("val_", "test_")) for n in self.values)

    @functools.cached_property
    def validates(self) -> bool:
        return any(n.endswith("loss") and n.startswith(("val_", "test_")) for n in self.values)


def read_keras_lines(lines: list[str]) -> list[PrintedLine]:
    """The last line of each epoch that Keras's `fit` printed."""
    lines = [part for line in lines for part in _split_at_epoch(line)]
    starts: list[tuple[int, int | None]] = []
    for index, line in enumerate(lines):
        header = _KERAS_EPOCH.search(line)
        # TensorFlow 1.14 to 2.0 print `Epoch 1/20` again when they validate.
        is_stray = "ETA:" in line or (starts and starts[-1][0] == index - 1 and "Epoch 1/" in line)
        if header and not is_stray:
            # A loop around `fit(epochs=1)` is one run.
            starts.append((index, None if header[2] == "1" else int(header[1])))
    ends = [*(index for index, _ in starts[1:]), len(lines)]
    found = [(epoch, _keras_epoch(lines[start:end])) for (start, epoch), end in zip(starts, ends)]
    # A copy may begin just below the first epoch's heading.
    if starts and starts[0][1] == 2:
        found.insert(0, (1, _keras_epoch(lines[: starts[0][0]])))
    return [PrintedLine(values, epoch, is_keras=True) for epoch, values in found if values]


def _split_at_epoch(line: str) -> list[str]:
    """The next epoch's heading may stand on the line of the last one's values."""
    header = None if "ETA:" in line else _KERAS_EPOCH.search(line)
    return [line[: header.start()], line[header.start() :]] if header and header.start() else [line]


def _keras_epoch(lines: list[str]) -> dict[str, float]:
    """The values that end an epoch, and not those of an `evaluate` that follows it."""
    bars = [index for index, line in enumerate(lines) if _KERAS_TIME.search(line)]
    values: dict[str, float] = {}
    for start, end in zip(bars, [*bars[1:], len(lines)]):
        *_, time = _KERAS_TIME.finditer(lines[start])
        wrapped = lines[start + 1 : min(end, start + _MOST_WRAPPED_LINES)]
        found = _keras_values("".join([lines[start][time.end() :], *wrapped]))
        if "val_loss" in found:
            return found
        batches = _KERAS_BATCHES.findall(lines[start])[:1]
        if start == bars[0] or not values:
            own_batches = batches
        if "loss" in found and batches == own_batches:
            values = found
    return values


def _keras_values(text: str) -> dict[str, float]:
    """Reads ` - loss: 0.2500 - ...` without its spaces, since a wrapped line may lose one."""
    name, *parts = "".join(text.split()).split(":")
    name = re.split("/step|/sample", name)[-1]
    values: dict[str, float] = {}
    for part in parts:
        number = _KERAS_NUMBER.match(part)
        if number is None or not name.startswith("-"):
            break
        values.setdefault(name[1:], float(number[0]))
        name = part[number.end() :]
    return values


def read_loop_lines(lines: list[str]) -> list[PrintedLine]:
    """The lines of any other training loop that give an epoch, a step or a value."""
    found: list[PrintedLine] = []
    heading, epoch, awaits_validation = None, 0.0, False
    for text in filter(_OF_INTEREST.search, lines):
        line = _loop_line(text, heading)
        if _repeats_earlier(text, line, epoch):
            continue
        if not line.values:
            # A heading such as `Validation:` names the set of the lines below it.
            is_heading = awaits_validation and text.rstrip().endswith(_HEADING_ENDS)
            heading = side_of(text) if is_heading else None
        elif line.trains or line.validates:
            heading, awaits_validation = None, not line.validates
        if line.values or line.epoch is not None:
            found.append(line)
            epoch = epoch if line.epoch is None else line.epoch
    # A validation's batches have the same numbers each time. A run's steps do not.
    numbers = [line.batch for line in found if line.validates and line.is_batch]
    has_batches = 2 * len(set(numbers)) <= len(numbers)
    for line in found:
        if line.validates and (line.trains or not has_batches):
            line.batch = None
    return found


def _repeats_earlier(text: str, line: PrintedLine, epoch: float) -> bool:
    """Whether a line only looks back, as `Best epoch: 8` does. `epoch` is the latest so far."""
    remark = _REMARK.search(text)
    if not line.values:
        return bool(remark or _ENDED.search(text))
    if line.trains and line.validates and line.epoch is not None and line.epoch > epoch:
        return False
    value = _FIRST_VALUE.search(text)
    return remark is not None and not (value and value.start() < remark.start())


def _loop_line(text: str, side: str | None) -> PrintedLine:
    line = PrintedLine()
    # Each value with its metric, the set that its name gives, and the set named before it.
    named: list[tuple[str, str | None, str | None, float]] = []
    name: list[str] = []
    for token in _TOKEN.finditer(_GLUED_EPOCH.sub(" ", text)):
        if token["word"]:
            name = [*name[-6:], *_words(token["word"])]
            side = _side(token["word"]) or side
            continue
        if token["number"] is None:
            name = []
            continue
        number = float(token["number"].replace(",", ""))
        if _count(line, name, number, token):
            # In `loss at step 5: 0.25`, the name waits for the next number.
            name = name[:-1] if "loss" in name else []
            continue
        own_side = next(filter(None, map(_side, reversed(name))), None)
        metric = _metric(name)
        if metric is None and len(name) == 1 and own_side and named:
            metric = named[-1][0]  # As in `loss train 0.25 valid 0.31`.
        if metric is None and token["total"]:
            line.batch = number
        elif metric is not None and not (token["decimals"] and "." not in token["number"]):
            if "batch" in name and line.batch is None:
                line.batch = 0
            total = 100 if token["percent"] else float(token["total"] or 1)
            named.append((metric, own_side, side, number / (total or 1)))
        name = []
    spelled_out = {(metric, own_side) for metric, own_side, _, _ in named}
    for metric, own_side, earlier, number in named:
        if own_side is None and (metric, earlier) not in spelled_out:
            own_side = earlier
        key = metric if metric in _OF_OPTIMIZER.values() else f"{own_side or 'train'}_{metric}"
        line.values.setdefault(key, number)
    line.is_redrawn = "%|" in text and line.trains and line.validates
    return line


def _count(line: PrintedLine, name: list[str], number: float, token: re.Match[str]) -> bool:
    """Notes an epoch or a step in `line`, if that is what `name` stands for."""
    if not name or name[-1] not in {"epoch", "epochs", *_STEP_WORDS}:
        return False
    # Lightning calls a loss `train_loss_epoch`.
    if "loss" in name and not token["number"].isdecimal():
        return False
    if token["percent"] or not 0 <= number < 1e12 or _NOT_COUNTS.intersection(name[-2:]):
        return True
    if name[-1] == "epochs" and not _LOSS_VALUE.search(token.string, token.end(), token.end() + 99):
        return True  # A setting.
    if name[-1] not in _STEP_WORDS:
        line.epoch = number if line.epoch is None else line.epoch
    elif line.step is None:
        line.step = line.batch = number
    return True


def _metric(name: list[str]) -> str | None:
    """The metric that a name ends in. Where it ends in `loss decreased`, there is none."""
    if _NOT_CURRENT.intersection(name):
        return None
    core = [word for word in name if word not in _FILLERS and not _side(word)]
    if core[-2:] == ["acc", "1"]:
        core.pop()
    if not core:
        return None
    if core[-1] == "loss":
        sides = [index for index, word in enumerate(name) if _side(word)]
        # The word before `loss` may name a part of it, unless it stands before the set's name.
        is_part = len(core) > 1 and not (sides and sides[-1] > name.index(core[-2]))
        return "_".join(core[-2:]) if is_part else "loss"
    return _OF_OPTIMIZER.get(" ".join(core[-2:])) or {**_METRICS, **_OF_OPTIMIZER}.get(core[-1])


_words = functools.lru_cache(maxsize=4096)(words)
_side = functools.lru_cache(maxsize=4096)(side_of)
