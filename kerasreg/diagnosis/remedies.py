"""The changes that suit a model, as calls that run on it."""

from kerasreg.diagnosis.model_facts import ModelFacts

_HIGHEST_RATE = 0.5


def regularise(facts: ModelFacts) -> list[str]:
    if not facts.rewritable:
        layer = "DropConnect(layer, 0.3)" if facts.recurrent else "DropConnectDense(units, 0.2)"
        return [
            f"Use `kerasreg.layers.{layer}` in the model's hidden layers.",
            "Add weight decay: `keras.optimizers.AdamW(weight_decay=0.05)`.",
        ]
    options = []
    if facts.classifies_images:
        options.append("augmentation=keras.layers.RandomTranslation(0.1, 0.1)")
    if facts.has_hidden_layer:
        name = "dropconnect" if facts.recurrent or facts.dropconnect else "dropout"
        rate = getattr(facts, name)
        if rate < _HIGHEST_RATE:
            options.append(f"{name}={min(max(rate + 0.2, 0.3), _HIGHEST_RATE):.2g}")
    options.append("weight_decay=0.1" if facts.penalized else "l2=1e-3")
    return [
        f"Train `kerasreg.regularize(build_model(), {options[0]})`.",
        "Search for the best mix: "
        "`kerasreg.tune(build_model, x, y, validation_data=(x_val, y_val))`.",
    ]


def relax(facts: ModelFacts) -> list[str]:
    present = {"dropout": facts.dropout, "dropconnect": facts.dropconnect, "l2": facts.penalized}
    options = ", ".join(f"{name}=0" for name, value in present.items() if value)
    if not options:
        return []
    if not facts.rewritable:
        return ["Regularise less: lower the model's dropout rates and penalties."]
    return [f"Regularise less: `kerasreg.regularize(model, {options})`."]


def enlarge(facts: ModelFacts) -> str:
    if facts.widest is None:
        return 'Add capacity, such as a hidden `keras.layers.Dense(128, activation="relu")`.'
    name, width = facts.widest
    return f"Add capacity: widen '{name}' from {width} to {max(4 * width, 32)}, or add a layer."
