"""Fine-tunes a pretrained ResNet-18 on 1,000 images, with and without a recipe.

Needs keras-hub. It downloads CIFAR-10, or takes the path of an `.npz` file with images `x`, from 0
to 255, and classes `y`.
"""

import contextlib
import sys

import keras
import keras_hub
import numpy as np

import kerasreg

if len(sys.argv) > 1:
    x, y = (np.load(sys.argv[1])[name] for name in "xy")
else:
    x, y = (part[:4000] for part in keras.datasets.cifar10.load_data()[0])
train, val, test = zip(*(np.split(part, [len(x) // 4, len(x) * 3 // 8]) for part in (x, y)))

for name in ("plain", "recipe"):
    keras.utils.set_random_seed(0)
    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=int(y.max()) + 1, activation="softmax"
    )
    model.preprocessor.image_size = (64, 64)
    model.compile(keras.optimizers.Adam(1e-3), "sparse_categorical_crossentropy", metrics=["acc"])
    block = contextlib.nullcontext()
    stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    if name == "recipe":
        moves = [keras.layers.RandomTranslation(0.1, 0.1), keras.layers.RandomFlip("horizontal")]
        block = kerasreg.recipe(model, augmentation=moves)
        stop = kerasreg.callbacks.EarlyStopping(patience=3)
    with block:
        model.fit(*train, validation_data=val, epochs=20, callbacks=[stop], verbose=0)
    loss, accuracy = model.evaluate(*test, verbose=0)
    print(f"{name}: test error {100 * (1 - accuracy):.1f}%, log-loss {loss:.3f}")
