"""The model tools on published architectures, with random weights."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

import tf_syncnorm as sn
from examples import convert_model
from tests.support.helpers import copies, spread
from tests.support.others import hub_backbone

keras, applications = tf.keras, tf.keras.applications
Stock, Sync = keras.layers.BatchNormalization, sn.SyncBatchNormalization
SHAPE = (32, 32, 3)
X = np.random.default_rng(0).uniform(0, 255, (4, *SHAPE)).astype("f4")
X[2:] /= 2


@pytest.mark.parametrize(
    "create",
    [
        applications.ResNet50,
        pytest.param(applications.MobileNetV3Small, marks=pytest.mark.once),
        pytest.param(applications.EfficientNetB0, marks=pytest.mark.once),
        pytest.param(applications.DenseNet121, marks=pytest.mark.once),
        pytest.param(hub_backbone, marks=[pytest.mark.once, pytest.mark.newest]),
    ],
)
@pytest.mark.slow
def test_same_inference_and_shared_statistics(create, mirrored):
    strategy = mirrored(2)
    with strategy.scope():
        model = create(input_shape=SHAPE, weights=None, include_top=False)
    norms = [layer for layer in model.layers if isinstance(layer, Stock)]
    y = model(X).numpy()
    sn.convert(model, momentum=0.0)
    assert {type(norm) for norm in norms} == {Sync}
    np.testing.assert_allclose(model(X), y, rtol=0, atol=2e-5 * np.abs(y).max())

    halves = spread(strategy, np.split(X, 2))
    strategy.run(lambda x: model(x, training=True), (halves,))
    for norm in norms:
        first, second = copies(norm.moving_variance)
        np.testing.assert_array_equal(first, second)
        assert (first != 1).any()
    seen = keras.Model(model.input, norms[0].input)(X).numpy().astype("f8")
    np.testing.assert_allclose(copies(norms[0].moving_variance)[1], seen.var((0, 1, 2)), rtol=2e-5)


@pytest.mark.once
@pytest.mark.slow
def test_resnet_50_has_its_published_cost():
    report = sn.profile(sn.convert(applications.ResNet50(weights=None)))
    assert report.parameters == 25_636_712
    # He et al. (2015), table 1: 3.8e9 multiply-adds, to two figures.
    assert 3.8e9 <= report.flops / 2 < 3.9e9
    assert report.collectives == 2 * 53


def run_tflite(content, x):
    """The output, and the names of the operators."""
    interpreter = tf.lite.Interpreter(model_content=content)
    runner = interpreter.get_signature_runner(next(iter(interpreter.get_signature_list())))
    (y,) = runner(**dict.fromkeys(runner.get_input_details(), x)).values()
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    codes = schema.ModelT.InitFromPackedBuf(content).operatorCodes
    return y, {names[code.builtinCode] for code in codes}


@pytest.mark.parametrize("to", ["sync", "batch", "frozen"])
def test_export_folds_batch_norm_away(to, tmp_path):
    model = keras.Sequential([keras.Input(SHAPE), keras.layers.Conv2D(4, 3), Stock()])
    sn.convert(model, momentum=0.0)(X, training=True)
    y = sn.convert(model, to)(X)
    model.export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(X), y, atol=2e-5)
    lite, operators = run_tflite(
        tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert(), X
    )
    np.testing.assert_allclose(lite, y, atol=2e-5)
    assert operators == {"CONV_2D"}


@pytest.mark.once
def test_the_example(mirrored, tmp_path, capsys):
    model = convert_model.main(tmp_path, mirrored(2))
    assert "Each step: 6 collectives, 1,024 bytes" in capsys.readouterr().out
    assert not any(isinstance(layer, Sync) for layer in model.layers)
    _, operators = run_tflite((tmp_path / "model.tflite").read_bytes(), X / 255)
    assert "CONV_2D" in operators and operators.isdisjoint({"MUL", "ADD", "SUB", "RSQRT"})
