"""What `tune` tries: arguments for `regularize`."""

from typing import Any

from kerasreg.diagnosis.model_facts import ModelFacts

# Sensible single remedies and one mix, tried before the sampler has anything to learn from.
_OPENING_MOVES: tuple[dict[str, Any], ...] = (
    {"dropout": 0.3},
    {"penalty": "l2", "l2": 1e-2},
    {"dropconnect": 0.3, "dropconnect_inference": "gaussian"},
    {"penalty": "l1", "l1": 1e-3},
    {"dropout": 0.5, "normalization": "batch", "penalty": "l2", "l2": 1e-3},
    {"dropout": 0.2, "decays": True, "weight_decay": 1.0},
)
_NOTHING = {
    "penalty": "none",
    "decays": False,
    "dropout": 0.0,
    "dropconnect": 0.0,
    "normalization": "none",
}
RANDOM_TRIALS = len(_OPENING_MOVES) + 4


def opening_move(number: int) -> dict[str, Any] | None:
    """Fixed values for an early trial, by its number after the unchanged model's."""
    return {**_NOTHING, **_OPENING_MOVES[number - 1]} if 0 < number <= len(_OPENING_MOVES) else None


def suggest(trial: Any, facts: ModelFacts) -> dict[str, Any]:
    """Draws one mix. Values are rounded, so that the printed call is the one that ran."""
    params: dict[str, Any] = {}
    penalty = trial.suggest_categorical("penalty", ["none", "l2", "l1", "l1 l2"])
    for name, low, high in (("l1", 1e-6, 3e-2), ("l2", 1e-5, 3e-1)):
        if name in penalty:
            params[name] = trial.suggest_float(name, low, high, log=True)
    if trial.suggest_categorical("decays", [False, True]):
        params["weight_decay"] = trial.suggest_float("weight_decay", 1e-2, 10.0, log=True)
    if facts.has_hidden_layer:
        params["dropout"] = trial.suggest_float("dropout", 0.0, 0.7, step=0.1)
        params["dropconnect"] = trial.suggest_float("dropconnect", 0.0, 0.5, step=0.1)
        if params["dropconnect"]:
            inference = trial.suggest_categorical("dropconnect_inference", ["mean", "gaussian"])
            params["dropconnect_inference"] = inference
        normalization = trial.suggest_categorical("normalization", ["none", "batch", "layer"])
        if normalization != "none":
            params["normalization"] = normalization
    return {
        name: float(f"{value:.2g}") if isinstance(value, float) else value
        for name, value in params.items()
        # A rate of zero is worth stating only where it removes something.
        if value or getattr(facts, name, None)
    }
