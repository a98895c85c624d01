"""A block that trades a second forward pass for the memory of its activations.

The block's Python runs once, under the user's own tapes, so its gradient is the plain one. We only
watch its ops. Where the gradient reads a tensor that stateless ops have made, we let that tensor
go, and run those ops again when it is needed. Whatever else they read stays in memory: arguments,
tensors from outside, the values of variables, stateful random numbers and the totals of messages.
An op that we miss or do not repeat therefore costs memory, and never changes a result.

`repeatable` says which ops may run again. `eager` and `graph` run them.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import keras, models, saved_tensors, saving, tracing
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers import nesting
from tf_syncnorm.layers.recompute import private, private_checkpoints, private_sharing
from tf_syncnorm.layers.recompute.eager import EagerRecording
from tf_syncnorm.layers.recompute.graph import GraphRecording
from tf_syncnorm.layers.recompute.private_checkpoints import Transparent


class _LikeTheBlocks:
    """A `call` with the signature of the block's, from which Keras decides what to pass to it."""

    def __get__(self, layer: Any, owner: Any = None) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            # Keras 2 converts the block with AutoGraph only if that is on where it is called.
            with _recording() as finish:
                outputs = layer.block(*args, **kwargs)
            return finish(outputs)

        if layer is not None:
            call.__signature__ = inspect.signature(layer.block.call)  # type: ignore[attr-defined]
        return call


@keras.utils.register_keras_serializable(package="tf_syncnorm")
class Recompute(Transparent, saving.KeepsFrozenLayers, keras.layers.Layer):
    """Keeps only a block's input for the backward pass, and runs the block again there.

    Outputs, gradients and state are those of the plain block. The second run repeats the ops of
    the first, and not its Python, on the same weights, statistics and random numbers. So it sends
    no message and changes nothing. With no gradient tape open, this layer is the plain block.

    >>> import tf_syncnorm as sn
    >>> block = keras.Sequential([keras.layers.Dense(4), sn.SyncBatchNormalization()])
    >>> model = keras.Sequential([keras.Input((2,)), Recompute(block)])
    >>> len(model.trainable_weights)
    4

    Args:
        block: A layer or a model.
        **kwargs: Those of any Keras layer, such as `name`.

    Call arguments:
        Those of the block.
    """

    call = _LikeTheBlocks()

    def __init__(self, block: Layer, **kwargs: Any) -> None:
        if not isinstance(block, keras.layers.Layer):
            raise ValueError(
                "`block` must be a layer or a model: put several layers into a "
                f"`keras.Sequential`. Received: block={block!r}"
            )
        private_checkpoints.restore_through_wrappers()
        private_sharing.clone_through_wrappers()
        # Keras reads the signature of `call` before it can track a layer.
        object.__setattr__(self, "block", block)
        # The block's own layers cast their inputs.
        super().__init__(**kwargs | {"autocast": False, "dtype": "float32"})
        object.__delattr__(self, "block")
        self.block, self.supports_masking = block, True
        self._allow_non_tensor_positional_args = True  # In Keras 3, the block decides that.
        if not self.trainable:
            block.trainable = False

    @property
    def weights(self) -> list[Any]:
        """In the block's order. Keras 2 would put the trainable ones first."""
        return list(self.block.weights)

    def build(self, input_shape: Any) -> None:
        self.built = True

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Keras 3 would trace `call`, and so build the block where all assignments are dropped."""
        if not self.block.built:
            private_sharing.build_unnumbered(self.block, *args, **kwargs)
        return super().compute_output_spec(*args, **kwargs)

    def reset_states(self, *args: Any, **kwargs: Any) -> None:
        """A Keras 2 model resets only those of its own layers that have this method."""
        if hasattr(self.block, "reset_states"):
            self.block.reset_states(*args, **kwargs)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        """The outputs carry the masks that the block gave them."""

    def get_config(self) -> dict[str, Any]:
        shared = {"shared": True} if private_sharing.in_config_of_sharing_model(self) else {}
        return {**super().get_config(), "block": nesting.serialize(self.block), **shared}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Recompute":
        config = dict(config)
        block = private_sharing.loaded_once(nesting.deserialize, config.pop("block"))
        if config.pop("shared", False) and not saving.in_keras_file():
            raise ValueError(private_sharing.SPLIT.format(block.name))
        return cls._with_block(block, config)

    @classmethod
    def _with_block(cls, block: Layer, config: dict[str, Any]) -> "Recompute":
        layer = cls(**config | {"block": block, "trainable": True})
        models.set_own_trainable(layer, config.get("trainable", True))
        return layer

    def _around(self, block: Layer) -> "Recompute":
        return self._with_block(block, self.get_config())


@tf.autograph.experimental.do_not_convert
@contextlib.contextmanager
def _recording() -> Iterator[Callable[[Any], Any]]:
    """Watches the ops of a block. Yields a function through which its outputs must pass."""
    eager = tf.executing_eagerly()
    trains = tracing.recording() and (eager or tf.inside_function() and not tracing.saving())
    # An outer `Recompute` repeats these ops with its own.
    if not trains or saved_tensors.current():
        yield lambda outputs: outputs
        return
    recording = EagerRecording() if eager else GraphRecording()

    with saved_tensors.using(recording), private.watching_ops(recording.on_op):
        yield tf.autograph.experimental.do_not_convert(recording.outputs)
