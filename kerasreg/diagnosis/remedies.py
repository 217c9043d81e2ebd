"""The changes that suit a model, as calls that run on it."""

from kerasreg.diagnosis.model_facts import ModelFacts

_TUNE = (
    "Search for the best mix: `kerasreg.tune(build_model, x, y, validation_data=(x_val, y_val))`."
)


def regularise(facts: ModelFacts) -> list[str]:
    if facts.ensemble:
        call = f"kerasreg.regularize(build_model(), {facts.ensemble})"
        return [f"Train an ensemble that shares its weights: `{call}`.", _TUNE]
    arguments = _suited(facts)
    # For a model with no hidden layer, or one that has the usual remedy already.
    arguments = arguments or ["weight_decay=0.1" if facts.penalized else "l2=1e-3"]
    start = "from its pretrained weights" if facts.has_base else "from the start"
    line = f"Train again {start}, inside {_block(arguments)}"
    if facts.has_recipe:
        return [f"Raise the recipe's rates, or compare it with {_block(arguments)}", _TUNE]
    return [line, _TUNE]


def relax(facts: ModelFacts) -> list[str]:
    if facts.has_recipe:
        return ["Regularise less: lower the recipe's rates, or train without it."]
    present = {"l2": facts.penalized, "dropconnect": facts.dropconnect, "dropout": facts.dropout}
    arguments = [f"{name}=0" for name, value in present.items() if value]
    call = f"`kerasreg.regularize(model, {', '.join(arguments)})`"
    return [f"Regularise less: {call}."] if arguments else []


def _suited(facts: ModelFacts) -> list[str]:
    if not facts.has_hidden_layer or facts.dropout >= 0.5:
        return []
    return [f"dropout={min(facts.dropout + 0.2, 0.5):.2g}"]


def _block(arguments: list[str]) -> str:
    return f"`with kerasreg.recipe(model, {', '.join(arguments)}):`"


def enlarge(facts: ModelFacts) -> str:
    if facts.widest is None:
        return 'Add capacity, such as a hidden `keras.layers.Dense(128, activation="relu")`.'
    name, width = facts.widest
    return f"Add capacity: widen '{name}' from {width} to {max(4 * width, 32)}, or add a layer."
