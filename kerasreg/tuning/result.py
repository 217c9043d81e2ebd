"""What `tune` returns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from kerasreg._core.copying import strategy_scope
from kerasreg._core.text_table import format_table
from kerasreg.tuning.plan import label


@dataclasses.dataclass(frozen=True, repr=False)
class TuneResult:
    """The outcome of `tune`. Prints as a table of trials.

    ```python
    result = kerasreg.tune(build_model, x, y, validation_split=0.2, trials=3, epochs=5)
    print(result.score, result.call)
    ```

    Attributes:
        model: The best trial's model, trained, restored and calibrated. With `folds`, that of
            its first fold.
        ensemble: One model that averages `models`. It usually beats `model`.
        models: The best few trials' models, best first, with one for each fold. A trial far worse
            than the best is left out. Any that another process or an earlier call trained is
            trained again when first asked for.
        params: The best trial's arguments for `regularize`, or for `recipe` where no copy could
            be made. Empty if the unchanged model won. Mixing is in `call` and `trials`.
        score: Its monitored value. A loss is without penalties, and folds are averaged.
        call: Code that turns a new `model` into the winner, ready to train.
        seed: The value given to `keras.utils.set_random_seed` before the winner was built.
        monitor: The name of the score.
        trials: A dict for each trial, ready for `pandas.DataFrame`.
        study: The Optuna study.
    """

    model: keras.Model
    params: dict[str, Any]
    score: float
    trials: list[dict[str, Any]]
    study: Any
    call: str
    seed: int
    monitor: str
    _leading_models: Callable[[], list[keras.Model]]
    _average: Callable[[list[keras.Model]], keras.Model]

    @functools.cached_property
    def models(self) -> list[keras.Model]:
        return self._leading_models()

    @functools.cached_property
    def ensemble(self) -> keras.Model:
        ensemble = self._average(self.models)
        if ensemble.compiled and not ensemble.optimizer.built:
            # Keras warns when it loads a model whose optimizer was saved unbuilt.
            with strategy_scope(ensemble):
                ensemble.optimizer.build(ensemble.trainable_variables)
        return ensemble

    def __repr__(self) -> str:
        rows = [("trial", "state", self.monitor, "epochs", "regularisation")]
        for t in self.trials:
            score = "-" if t["score"] is None else f"{t['score']:.4g}"
            epochs = f"{t['epochs']}{'*' if t.get('hit_cap') else ''}"
            rows.append((str(t["trial"]), t["state"], score, epochs, label(t["params"])))
        lines = [format_table(rows)]
        if any(trial.get("hit_cap") for trial in self.trials):
            lines.append("* Hit the cap on `epochs` before patience ran out. Raise it to see more.")
        return "\n".join([*lines, f"Best, with {self.monitor} {self.score:.4g}:", self.call])

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the models, and not the data and the function that could make them."""
        return {**vars(self), "_leading_models": functools.partial(list, self.models)}
