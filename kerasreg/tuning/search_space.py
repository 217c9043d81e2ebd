"""What `tune` tries: arguments for `regularize`."""

from typing import Any

from kerasreg.diagnosis.model_facts import ModelFacts
from kerasreg.techniques.catalogue import TECHNIQUES

# Sensible single remedies and one mix, tried before the sampler has anything to learn from.
_OPENING_MOVES: tuple[dict[str, Any], ...] = (
    {"dropout": 0.3},
    {"penalty": "l2", "l2": 1e-2},
    {"dropconnect": 0.3, "dropconnect_inference": "gaussian"},
    {"penalty": "l1", "l1": 1e-3},
    {"dropout": 0.5, "normalization": "batch", "penalty": "l2", "l2": 1e-3},
    {"dropout": 0.2, "decays": True, "weight_decay": 1.0},
)
_NOTHING = {name: value for technique in TECHNIQUES for name, value in technique.unused.items()}
RANDOM_TRIALS = len(_OPENING_MOVES) + 4


def opening_move(number: int) -> dict[str, Any] | None:
    """Fixed values for an early trial, by its number after the unchanged model's."""
    return {**_NOTHING, **_OPENING_MOVES[number - 1]} if 0 < number <= len(_OPENING_MOVES) else None


def suggest(trial: Any, facts: ModelFacts) -> dict[str, Any]:
    """Draws one mix. Values are rounded, so that the printed call is the one that ran."""
    params: dict[str, Any] = {}
    for technique in TECHNIQUES:
        params.update(technique.suggest(trial, facts))
    return {
        name: float(f"{value:.2g}") if isinstance(value, float) else value
        for name, value in params.items()
        # A rate of zero is worth stating only where it removes something.
        if value or getattr(facts, name, None)
    }
