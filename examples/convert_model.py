"""Takes a `keras.applications` model through profile, convert, fit, recalibrate and export.

python examples/convert_model.py [FOLDER]
"""

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn

keras = tf.keras


def main(folder: Path, strategy: tf.distribute.Strategy) -> tf.keras.Model:
    # Stand-ins for your images and labels.
    rng = np.random.default_rng(0)
    images, labels = rng.random((16, 32, 32, 3), "float32"), rng.integers(10, size=16)
    data = tf.data.Dataset.from_tensor_slices((images, labels)).batch(8, drop_remainder=True)

    with strategy.scope():
        base = keras.applications.MobileNet(
            (32, 32, 3), alpha=0.25, include_top=False, weights=None
        )
        # Images this small need only the first block.
        features = keras.layers.GlobalAveragePooling2D()(base.get_layer("conv_pw_1_relu").output)
        model = keras.Model(base.input, keras.layers.Dense(10, "softmax")(features))
        print(sn.profile(model))

        model = sn.convert(model, "sync")
        report = sn.profile(model)
        print(f"Each step: {report.collectives} collectives, {report.bytes:,} bytes")
        model.compile("sgd", "sparse_categorical_crossentropy")

    model.fit(data, shuffle=False, verbose=2)
    sn.recalibrate(model, data)

    model = sn.convert(model, "batch")
    model.export(str(folder / "saved_model"))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved_model"))
    (folder / "model.tflite").write_bytes(converter.convert())
    print(f"Wrote saved_model/ and model.tflite to {folder}")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?", type=Path, default="exported", help="where to export")
    arguments = parser.parse_args()
    if not tf.config.list_physical_devices("GPU"):  # Two replicas on the CPU instead.
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    main(arguments.folder, tf.distribute.MirroredStrategy(devices))
