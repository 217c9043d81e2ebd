"""Exported models predict the same, and draw nothing unless asked to."""

import keras
import numpy as np
import pytest
from exports import IN_MODELS, INPUT_SHAPE, model_with
from support import BACKEND, normal

from kerasreg.layers import DropConnectDense

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="exported from TensorFlow")
X = normal(1, *INPUT_SHAPE)


def everything(**options):
    trained = model_with(IN_MODELS)
    trained.fit(normal(8, *INPUT_SHAPE), normal(8, 2), verbose=0)
    relu = DropConnectDense(4, activation="relu", inference="gaussian", **options)
    model = keras.Sequential([keras.Input(INPUT_SHAPE), trained, relu])
    return model, model.predict_on_batch(X)


@pytest.mark.slow
@pytest.mark.parametrize("samples", [None, 16])
def test_saved_model(samples, tmp_path):
    import tensorflow as tf

    model, expected = everything(inference_samples=samples)
    model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    graph = loaded.signatures["serve"].graph.as_graph_def()
    operations = {node.op for function in graph.library.function for node in function.node_def}
    assert any("Random" in op for op in operations) == bool(samples)
    if samples:
        assert (loaded.serve(X).numpy() != loaded.serve(X).numpy()).any()
    else:
        np.testing.assert_allclose(loaded.serve(X), expected, atol=1e-5)


@pytest.mark.slow
def test_litert(tmp_path):
    interpreters = pytest.importorskip("ai_edge_litert.interpreter")
    model, expected = everything()
    path = str(tmp_path / "model.tflite")
    model.export(path, format="litert", verbose=False)
    interpreter = interpreters.Interpreter(model_path=path)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], X)
    for _ in range(2):
        interpreter.invoke()
        output = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.slow
def test_onnx(tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, expected = everything()
    path = str(tmp_path / "model.onnx")
    model.export(path, format="onnx", verbose=False)
    assert not any("Random" in node.op_type for node in onnx.load(path).graph.node)
    session = runtime.InferenceSession(path)
    np.testing.assert_allclose(
        session.run(None, {session.get_inputs()[0].name: X})[0], expected, atol=1e-5
    )
