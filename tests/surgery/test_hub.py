"""Real KerasHub tasks. They run where `keras_hub` imports, and one downloads its weights."""

import keras
import numpy as np
import pytest
from blocks import dropouts, is_noisy
from support import ROOT, python

import kerasreg

try:
    import keras_hub
except ImportError, AttributeError:
    pytest.skip("needs keras-hub, and a Keras that it imports on", allow_module_level=True)

pytestmark = pytest.mark.slow
TEXTS, LABELS = ["the fox", "the dog ran", "fox ran", "dog"], np.array([0, 1, 0, 1])


def bert():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "fox", "dog", "ran"]
    tokenizer = keras_hub.models.BertTokenizer(vocabulary=words)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=6)
    backbone = keras_hub.models.BertBackbone(len(words), 2, 2, 8, 16, max_sequence_length=6)
    # `fit` and `predict` would need further packages to tokenise, so the task is given tokens.
    return keras_hub.models.BertTextClassifier(backbone, 2), preprocessor(TEXTS), preprocessor


def test_hub_bert_has_its_own_dropout_set(tmp_path, capsys):
    task, batch, preprocessor = bert()
    expected = task.predict(batch, verbose=0)
    copy = kerasreg.regularize(task, dropout=0.3, weight_decay=0.1)
    copy.save(tmp_path / "copy.keras")
    for other in (copy, keras.saving.load_model(tmp_path / "copy.keras"), kerasreg.strip(copy)):
        assert type(other) is type(task)
        assert [layer.rate for layer in dropouts(other)] == [0.3] * len(dropouts(task))
        np.testing.assert_allclose(other.predict(batch, verbose=0), expected, atol=1e-6)
    copy.fit(batch, LABELS, verbose=0)
    assert not is_noisy(kerasreg.regularize(task, dropout=0), batch)
    with kerasreg.recipe(task, dropout=0):
        assert not is_noisy(task, batch)
    task.preprocessor = preprocessor
    with kerasreg.recipe(task, dropout=1e-9):
        np.testing.assert_allclose(
            kerasreg.predict_mc(task, TEXTS, 2, verbose=0).mean, expected, atol=1e-5
        )
    assert "added" not in capsys.readouterr().out
    task.preprocessor = None
    with kerasreg.recipe(task, mixup=0.2):
        assert np.isfinite(task.fit(batch, LABELS, verbose=0).history["loss"]).all()
    assert "tokens mixed after" in capsys.readouterr().out


def test_hub_lora_trains_in_a_recipe_and_in_a_copy(tmp_path):
    task, batch, _ = bert()
    task.backbone.enable_lora(2)
    task.compile(keras.optimizers.SGD(0.1))
    copy = kerasreg.regularize(task, dropout=0.2)
    copy.save(tmp_path / "copy.keras")
    for other in (copy, keras.saving.load_model(tmp_path / "copy.keras", compile=False)):
        assert [layer.rate for layer in dropouts(other)] == [0.2] * len(dropouts(task))
    copy.fit(batch, LABELS, verbose=0)
    with kerasreg.recipe(task, dropout=0.2, l2=0.01, dropconnect=0.1, weight_decay=0.1):
        task.fit(batch, LABELS, verbose=0)
    for model in (task, copy):
        factors = [w.numpy() for w in model.trainable_weights if w.name == "lora_kernel_b"]
        assert len(factors) == 4 and all(factor.any() for factor in factors)


def test_hub_pretrained_resnet_keeps_its_preprocessor():
    task = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k", num_classes=2)
    task.preprocessor.image_size = (32, 32)
    images = np.random.default_rng(0).uniform(0, 255, (4, 20, 20, 3)).astype("float32")
    expected = task.predict(images, verbose=0)
    for copy in (kerasreg.regularize(task, dropout=0.3), kerasreg.strip(task)):
        assert type(copy) is type(task)
        np.testing.assert_allclose(copy.predict(images, verbose=0), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"kerasreg.recipe\(model, l2=0.1\)"):
        kerasreg.regularize(task, l2=0.1)
    flip = keras.layers.RandomFlip("horizontal")
    with kerasreg.recipe(task, dropout=1e-9, l2=0.1, augmentation=flip, mixup=0.2, cutmix=1.0):
        mean = kerasreg.predict_mc(task, images, 2, verbose=0).mean
        np.testing.assert_allclose(mean, expected, atol=1e-4)
        task.fit(images, LABELS, verbose=0)
    assert not np.allclose(task.predict(images, verbose=0), expected)


def test_hub_fine_tuning_example_runs(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", x=rng.uniform(0, 255, (40, 8, 8, 3)), y=np.arange(40) % 2)
    output = python(ROOT / "examples/fine_tuning.py", tmp_path / "data.npz", KERAS_MAX_EPOCHS="1")
    assert output.count("test error") == 2
    assert "augmentation: random_translation" in output
