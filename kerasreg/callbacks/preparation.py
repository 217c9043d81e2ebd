"""Sets up scoring for one `fit`, from the callback's arguments and `fit`'s own."""

from collections.abc import Mapping
from typing import Any

import keras

from kerasreg._core.scopes import preserved_generators
from kerasreg.callbacks.scoring.evaluation import Evaluation, Settings
from kerasreg.callbacks.scoring.output_layer import is_classifier
from kerasreg.callbacks.scoring.skips import Skips
from kerasreg.callbacks.scoring.sources import Given, find_sources

_STEPS = {"average_weights": "averaging", "calibrate": "calibration"}


def prepare(
    model: Any,
    given: Given,
    fit: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    monitor: str | None,
) -> tuple[Evaluation | None, Skips]:
    """`options` is the callback's config. There is no evaluation where there is no data."""
    skips = Skips(
        wanted={"true gap", *(step for name, step in _STEPS.items() if options[name])},
        insisted={step for name, step in _STEPS.items() if options[name] is True},
    )
    if not isinstance(model, keras.Model):
        return None, skips
    if not is_classifier(model):
        skips.wanted.discard("calibration")
    with preserved_generators():
        sources = find_sources(model, given, fit)
    if sources.validation is None:
        reason = sources.no_validation or "`validation_data=False` keeps to the logs"
        for name in (*_STEPS, "include_initial"):
            if options[name] is True:
                raise ValueError(
                    f"EarlyStopping needs `validation_data` for `{name}=True`, but {reason}."
                )
        skips.skip(reason, *_STEPS.values(), *([] if sources.train else ["true gap"]))
        if sources.train is None:
            return None, skips
    elif sources.train is None:
        skips.skip(sources.no_train, "true gap")
    settings = Settings(
        monitor, bool(options["average_weights"]), bool(options["calibrate"]), given.batch_size
    )
    return Evaluation(model, sources, settings, skips), skips
