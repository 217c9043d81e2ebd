"""The data-driven half of `EarlyStopping`: measures each epoch and proposes its best weights."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from kerasreg._core.anatomy import walk
from kerasreg._core.batches import Batches
from kerasreg._core.compiled_loss import CompiledLoss
from kerasreg._core.scopes import preserved_generators, preserved_state
from kerasreg.callbacks.scoring.batch_statistics import BatchStatistics
from kerasreg.callbacks.scoring.output_layer import NotFoldable, OutputLayer
from kerasreg.callbacks.scoring.scorer import Score, Scorer
from kerasreg.callbacks.state.averaging import RunningAverage, Weights
from kerasreg.callbacks.state.run import Candidate
from kerasreg.layers._parts.kinds import ramping_layers

LOSS_MONITORS = ("val_loss", "val_data_loss")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How the restored model scores."""

    temperature: float
    score: float | None
    penalty: float


class Evaluation:
    """Leaves the model and every generator as it found them, so training is unchanged."""

    def __init__(
        self,
        model: keras.Model,
        validation: Batches | None,
        train: Batches | None,
        monitor: str,
        average: bool | str,
        calibrate: bool | str,
    ) -> None:
        self._model, self._validation, self._train = model, validation, train
        self._monitor = monitor
        self._loss = CompiledLoss.of(model)
        self._statistics: BatchStatistics | None = None
        self._metrics: set[str] = set()
        self._test_function: Any = None
        self.notes: list[str] = []
        self.constant_loss: float | None = None
        with preserved_generators():
            for name, batches in (("train_data", train), ("validation_data", validation)):
                if batches is not None:
                    self._check_fit(name, batches)
            self._output_layer = self._find_output_layer(calibrate)
        self._scorer = Scorer(model, self._loss, self._output_layer)
        self._train_scorer = Scorer(model, self._loss, None)
        # A variational model's validation loss is meaningless without its KL term.
        self._with_penalty = bool(ramping_layers(model))
        if self._with_penalty:
            self.constant_loss = None
        self.scores_monitor = validation is not None and (
            monitor in LOSS_MONITORS or monitor in self._metrics
        )
        self._averages = bool(average) and self.scores_monitor
        if average and validation is not None and not self._averages:
            self._skip("averaging", average, f"'{monitor}' cannot be scored on validation data")

    def _check_fit(self, name: str, batches: Batches) -> None:
        model, batch = self._model, batches.first()
        self._test_function = None
        try:
            if not model.built:
                model(batch.x)
            with self._testing():
                logs = model.test_on_batch(*batch, return_dict=True)
            shapes = [
                t.shape for t in keras.tree.flatten(model.compute_output_spec(_spec(batch.x)))
            ]
        except Exception as error:
            raise ValueError(f"`{name}` does not fit the model: {error}") from error
        if not batches.has_finite_targets():
            raise ValueError(f"`{name}` has NaN or infinite targets or sample weights.")
        if not math.isfinite(logs["loss"]) and not batches.has_finite_inputs():
            raise ValueError(f"`{name}` has NaN or infinite inputs.")
        self._metrics = {f"val_{key}" for key in logs}
        if self._loss is not None and len(shapes) == 1:
            labels = batches.labels()
            for part in labels:
                self._loss.check_labels(name, part, shapes[0][-1])
            if len(shapes[0]) <= 2 and batch.sample_weight is None:
                self.constant_loss = self._loss.of_constant(np.concatenate(labels))

    def _find_output_layer(self, calibrate: bool | str) -> OutputLayer | None:
        if not calibrate or self._validation is None:
            return None
        try:
            return OutputLayer.find(self._model, self._loss, self._validation.first().x)
        except NotFoldable as reason:
            self._skip("calibration", calibrate, str(reason))
            return None

    def _skip(self, step: str, setting: bool | str, reason: str) -> None:
        if setting is True:
            raise ValueError(f"EarlyStopping was asked for {step}, but {reason}.")
        self.notes.append(f"No {step}: {reason}.")

    def measure(self, logs: dict[str, Any]) -> float | None:
        """Adds the gap and what else is missing to `logs`; returns the live weights' score."""
        found: dict[str, float] = {}
        score = None
        with preserved_generators():
            if self._validation is not None:
                val = self._scorer.score(self._validation, calibrate=True)
                found.update(val_data_loss=val.comparable, penalty=val.penalty)
                if self._output_layer is not None:
                    scale = val.comparable / val.loss if val.loss else 1.0
                    found["val_calibrated_loss"] = val.calibrated * scale
                if "val_loss" not in logs:
                    found["val_loss"] = val.loss + val.penalty
                    if len(self._metrics) > 1:
                        found.update(self._evaluate())
                if self.scores_monitor:
                    is_known = self._monitor in found and self._monitor not in LOSS_MONITORS
                    score = found[self._monitor] if is_known else self._monitored(val)
            if self._train is not None:
                train = self._train_scorer.score(self._train)
                found.setdefault("penalty", train.penalty)
                found.setdefault("val_data_loss", logs.get("val_loss", math.nan) - train.penalty)
                found["train_data_loss"] = train.comparable
                found["gap"] = found["val_data_loss"] - train.comparable
        for key, value in found.items():
            logs.setdefault(key, value)
        return score

    def alternatives(self, live: Candidate, average: RunningAverage) -> list[Candidate]:
        """Adds `live` to the average, and scores it and the optimizer's own average."""
        model, found = self._model, []
        if not self._averages:
            return []
        average.update(live.weights, [keras.backend.is_float_dtype(w.dtype) for w in model.weights])
        with preserved_generators(), self._restoring(live.weights):
            if uses_ema(model):
                model.optimizer.finalize_variable_values(model.trainable_weights)
                weights = model.get_weights()
                # On JAX they share buffers with the optimizer, which scoring would free.
                model.set_weights(weights)
                found.append(self._candidate(weights, live.epoch))
            if average.count > 1:
                model.set_weights(average.weights)
                refreshed = self._refresh_statistics(live.weights, average.weights)
                weights = model.get_weights() if refreshed else average.weights
                found.append(self._candidate(weights, live.epoch))
        return found

    def initial_score(self) -> float | None:
        with preserved_generators():
            return self._monitored() if self.scores_monitor else None

    def finish(self) -> Outcome | None:
        """Calibrates the weights that the model holds, and scores the result."""
        if self._validation is None:
            return None
        with preserved_generators():
            score = self._scorer.score(self._validation, calibrate=True)
            temperature = score.temperature
            if self._output_layer is not None and temperature > 1:
                self._output_layer.fold(temperature)
                score = self._scorer.score(self._validation)
            if self._monitor in LOSS_MONITORS:
                return Outcome(temperature, score.loss, score.penalty)
            return Outcome(temperature, self._evaluate().get(self._monitor), score.penalty)

    def _candidate(self, weights: Weights, epoch: int) -> Candidate:
        return Candidate(weights, epoch, self._monitored(), averaged=True)

    def _monitored(self, score: Score | None = None) -> float:
        assert self._validation is not None
        if self._monitor not in LOSS_MONITORS:
            return float(self._evaluate()[self._monitor])
        score = score or self._scorer.score(self._validation, calibrate=True)
        return score.calibrated + (score.penalty if self._with_penalty else 0.0)

    def _evaluate(self) -> dict[str, float]:
        assert self._validation is not None
        with self._testing():
            logs = self._validation.evaluate(self._model)
        return {f"val_{key}": value for key, value in logs.items()}

    @contextlib.contextmanager
    def _testing(self) -> Iterator[None]:
        """Evaluates through a function of our own.

        On TensorFlow, one that has seen labels both as a column and flat forgets their rank,
        which would break `fit`'s validation.
        """
        model = self._model
        theirs, model.test_function = model.test_function, self._test_function
        try:
            with preserved_state(model):
                yield
        finally:
            self._test_function, model.test_function = model.test_function, theirs

    @contextlib.contextmanager
    def _restoring(self, weights: Weights) -> Iterator[None]:
        try:
            yield
        finally:
            self._model.set_weights(weights)

    def _refresh_statistics(self, live: Weights, average: Weights) -> bool:
        if self._train is None:
            return False
        if self._statistics is None:
            # Statistics that training leaves alone belong to a frozen base, and must stay.
            pairs = zip(self._model.weights, live, average)
            moving = {id(v) for v, a, b in pairs if v.name == "moving_mean" and (a != b).any()}
            norms = [
                layer
                for layer in walk(self._model)
                if isinstance(layer, keras.layers.BatchNormalization)
                and id(layer.moving_mean) in moving
            ]
            self._statistics = BatchStatistics(self._model, norms)
        return self._statistics.recompute(self._train)


def uses_ema(model: keras.Model) -> bool:
    optimizer = getattr(model, "optimizer", None)
    return bool(getattr(getattr(optimizer, "inner_optimizer", optimizer), "use_ema", False))


def _spec(x: Any) -> Any:
    return keras.tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype), x)


def describe_restored(best: Candidate, monitor: str, outcome: Outcome | None) -> str:
    if math.isnan(best.score):
        return "the starting weights, as no epoch had a finite score"
    parts = ["the starting weights" if best.epoch < 0 else f"epoch {best.epoch + 1}"]
    parts.append("averaged" if best.averaged else "not averaged")
    parts.append(f"temperature {outcome.temperature if outcome else 1:.3g}")
    score = best.score if outcome is None or outcome.score is None else outcome.score
    text = f"{', '.join(parts)}; {monitor} {score:.5g}"
    if outcome and outcome.penalty and monitor in LOSS_MONITORS:
        text += f" plus penalty {outcome.penalty:.5g}"
    return text
