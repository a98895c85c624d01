"""Finds TensorFlow and its Keras, and refuses those that the package cannot run on."""

import os
import re
from importlib import metadata

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    if error.name != "tensorflow":
        raise
    raise ImportError(
        "tf_syncnorm needs TensorFlow, and leaves the choice of build to you: run "
        "`pip install tensorflow`, or 'tensorflow[and-cuda]', or tensorflow-cpu, "
        "or on a TPU VM tensorflow-tpu."
    ) from None


def require_version(package: str, version: str, oldest: tuple[int, int]) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        wanted = ".".join(map(str, oldest))
        # Such as tensorflow-cpu, which `pip install tensorflow` would overwrite.
        build = metadata.packages_distributions().get(package, [package])[0]
        cure = f"pip install '{build}>={wanted}'"
        if build.replace("_", "-") == "tensorflow-gpu":  # This build ended with 2.12.
            cure = f"pip uninstall {build} && pip install 'tensorflow[and-cuda]>={wanted}'"
        raise ImportError(
            f"tf_syncnorm needs {package} {wanted} or newer: run `{cure}`. "
            f"Found: {package} {version}"
        )


require_version("tensorflow", tf.__version__, (2, 15))

try:
    keras = tf.keras
    KERAS_3 = hasattr(keras, "ops")
except ImportError as error:
    if os.environ.get("TF_USE_LEGACY_KERAS") not in ("1", "true", "True"):
        raise
    release = ".".join(tf.__version__.split(".")[:2])
    raise ImportError(
        "TF_USE_LEGACY_KERAS asks for Keras 2, which cannot be imported: run "
        f"`pip install --no-deps 'tf-keras=={release}.*'`, or unset the variable."
    ) from error

if KERAS_3:
    require_version("keras", keras.version(), (3, 8))
    if keras.backend.backend() != "tensorflow":
        raise ImportError(
            "tf_syncnorm runs on Keras's TensorFlow back end only: set "
            f"KERAS_BACKEND=tensorflow. Found: {keras.backend.backend()!r}"
        )


# Where the private modules lie: Keras 2 is `keras` up to 2.15, and `tf_keras` from then on.
KERAS_SOURCE = keras.layers.Layer.__module__.partition(".")[0] + ".src"
KERAS_VERSION = [int(n) for n in keras.version().split(".")[:2]] if KERAS_3 else [2]
