"""One example, with non-default arguments, of every serialisable object that is exported."""

import keras

import kerasreg
from kerasreg import callbacks, criteria, layers, optimizers, regularizers

INPUT_SHAPE = (4, 4, 3)
EXPORTS = {
    name: getattr(module, name)
    for module in (layers, regularizers, optimizers, callbacks, criteria)
    for name in module.__all__
}


def arguments():
    """Fresh constructor arguments by name."""
    dense = keras.layers.Dense
    return {
        "ConcreteDropout": {
            "layer": dense(5),
            "train_size": 100,
            "targets": 3,
            "initial_rate": 0.3,
            "weight_strength": 0.1,
            "entropy_strength": 2.0,
            "seed": 3,
        },
        "DropBlock2D": {"rate": 0.3, "block_size": 2, "data_format": "channels_first", "seed": 3},
        "DropConnect": {
            "layer": keras.layers.Conv2D(3, 2),
            "rate": 0.3,
            "weight_names": ("kernel",),
            "seed": 3,
        },
        "DropConnectDense": {
            "units": 5,
            "rate": 0.3,
            "sampling": "batch",
            "inference": "gaussian",
            "drop_bias": False,
            "activation": keras.activations.tanh,
            "seed": 3,
        },
        "StochasticDepth": {"rate": 0.3, "seed": 3},
        "TiedDense": {
            "units": 5,
            "activation": keras.activations.tanh,
            "transpose_activation": keras.activations.sigmoid,
            "use_bias": False,
        },
        "VanillaDropout": {"rate": 0.3, "noise_shape": (None, 1, 4, None), "seed": 3},
        "VariationalDropoutDense": {
            "units": 5,
            "train_size": 100,
            "targets": 3,
            "kl_weight": 0.5,
            "ramp_epochs": 2,
            "threshold": 2.0,
            "seed": 3,
        },
        "WeightPenalty": {"layer": dense(5), "regularizer": regularizers.L2(0.2)},
        "L1": {"strength": 0.2},
        "L2": {"strength": 0.2},
        "ElasticNet": {"strength": 0.2, "l1_ratio": 0.3},
        "GroupLasso": {"strength": 0.2, "axis": (1,)},
        "Proximal": {"optimizer": keras.optimizers.SGD(0.25, momentum=0.5, name="sgd")},
        "EarlyStopping": {
            "monitor": "val_mae",
            "min_delta": 0.1,
            "patience": None,
            "verbose": 1,
            "mode": "min",
            "baseline": 2.0,
            "restore_best_weights": False,
            "start_from_epoch": 2,
            "criterion": [criteria.Gap(0.5), criteria.ProgressQuotient(2, strip=3)],
            "average_weights": False,
            "calibrate": False,
            "include_initial": True,
            "checkpoint": "best.keras",
            "backup_dir": "backups",
            "validation_steps": 3,
            "batch_size": 7,
            "target_loss": 0.3,
            "report": False,
        },
        "Gap": {"threshold": 0.5},
        "GeneralizationLoss": {"alpha": 3.0},
        "ProgressQuotient": {"alpha": 2.0, "strip": 3},
        "SuccessiveIncreases": {"strips": 2, "strip": 3},
    }


def make(name):
    return EXPORTS[name](**arguments()[name])


def model_with(names):
    """A compiled model with a branch for each named layer or regularizer."""
    inputs = keras.Input(INPUT_SHAPE)
    branches = []
    for name in names:
        item = make(name)
        if not isinstance(item, keras.Layer):
            item = keras.layers.Dense(2, kernel_regularizer=item, activity_regularizer=item)
        branches.append(keras.layers.Flatten()(item(inputs)))
    merged = keras.layers.Concatenate()(branches) if len(branches) > 1 else branches[0]
    head = keras.layers.Dense(2, kernel_regularizer=kerasreg.regularizers.L1(1e-3))
    model = keras.Model(inputs, head(merged))
    model.compile(optimizers.Proximal(keras.optimizers.Adam(0.01)), "mse")
    return model


IN_MODELS = [*layers.__all__, *regularizers.__all__]
