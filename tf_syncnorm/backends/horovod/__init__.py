"""Horovod, which is imported only when a layer asks for it."""

import os
import sys
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

_INIT = "Run `import horovod.tensorflow as hvd; hvd.init()` before the first training step."


def running() -> Any:
    """`horovod.tensorflow`, if the program has imported and initialised it, else None."""
    hvd = sys.modules.get("horovod.tensorflow")
    return hvd if hvd is not None and hvd.is_initialized() else None


def own_layer() -> type | None:
    """Horovod's synchronised layer, if the program has imported it."""
    return getattr(sys.modules.get("horovod.tensorflow"), "SyncBatchNormalization", None)


def refuse_own_layer(layers: Iterable[Any], tool: str) -> None:
    """The tools cannot see that layer's collectives, and would take it to be unsynchronised."""
    kind: Any = own_layer() or ()
    if names := [x.name for x in layers if isinstance(x, kind) and x.trainable]:
        raise ValueError(
            f"`{tool}` would take Horovod's own layer to be unsynchronised: call "
            f"`sn.convert(model)` first. Received: the layer '{names[0]}'"
        )


def check_not_forgotten() -> None:
    """A program that imports Horovod and is one of several ranks does not mean to be alone."""
    sizes = (os.environ.get(name, "1") for name in ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE"))
    if "horovod.tensorflow" in sys.modules and any(size != "1" for size in sizes):
        raise RuntimeError(
            f"This process is one of several ranks, but Horovod is not initialised. {_INIT} "
            "For ranks that train on their own, pass `synchronized=False`."
        )


def check_not_bypassed() -> None:
    """For `backend="strategy"`, as a model that was saved under a strategy may hold."""
    if (hvd := running()) and hvd.size() > 1 and not tf.distribute.has_strategy():
        raise RuntimeError(
            f"backend='strategy' has no strategy here, and would ignore the other {hvd.size() - 1} "
            "Horovod rank(s). Use `sn.convert(model, backend='auto')`, or for ranks that train on "
            "their own, `synchronized=False`."
        )


def require() -> Any:
    try:
        import horovod.tensorflow as hvd
    except ImportError as error:
        raise ImportError(
            "backend='horovod' needs Horovod, built for this TensorFlow. Run "
            "`python -m tf_syncnorm install-horovod`."
        ) from error
    if not hvd.is_initialized():
        raise RuntimeError(f"backend='horovod' needs Horovod to be initialised. {_INIT}")
    return hvd
