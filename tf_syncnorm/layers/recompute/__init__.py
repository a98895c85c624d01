"""A block that trades a second forward pass for the memory of its activations.

`tf.recompute_grad` runs a block's Python twice, so dropout would draw other numbers, and batch norm
would send its messages and move its statistics again. Here the Python runs once, under the user's
own tapes, so its gradient is the plain one. We only watch its ops. Where the gradient reads a
tensor that stateless ops have made, we let that tensor go, and run those ops again when it is
needed. Whatever else they read stays in memory: arguments, tensors from outside, the values of
variables, stateful random numbers and the totals of messages. An op that we miss or do not repeat
therefore costs memory, and never changes a result.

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
    """A descriptor that gives each `Recompute` a `call` with the signature of its block's.

    Keras reads that signature to decide whether to pass `training` and `mask`
    (keras/src/layers/layer.py, `Layer.__init__`). With a fixed one, the block would miss arguments
    that it takes, or get some that it does not.
    """

    def __get__(self, layer: Any, owner: Any = None) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            # This function must not be marked `do_not_convert`. Keras 2 puts the block's `call`
            # through AutoGraph only if AutoGraph is on in its caller
            # (tf_keras/src/engine/base_layer.py, `_autographed_call`), and the block may need it.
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
        _patch_for_wrappers()
        # Keras's constructor reads the signature of `call`, which needs `self.block`. But Keras
        # cannot track a layer until that constructor has run. So the block is set once without
        # tracking, and again properly afterwards.
        object.__setattr__(self, "block", block)
        # The block's own layers cast their inputs. A cast here could round away digits first.
        super().__init__(**kwargs | {"autocast": False, "dtype": "float32"})
        object.__delattr__(self, "block")
        self.block, self.supports_masking = block, True
        # Keras 3 refuses positional arguments that are not tensors, unless a layer allows them. We
        # let them through, and the block applies its own rule.
        private.allow_any_arguments(self)
        if not self.trainable:
            block.trainable = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keras 2 unpickles a layer without its constructor."""
        _patch_for_wrappers()
        super().__setstate__(state)

    @property
    def weights(self) -> list[Any]:
        """The block's weights, in its own order, so that `set_weights` takes the block's list.

        Keras 2's default would put all the trainable ones first (tf_keras/src/engine/base_layer.py,
        `Layer.weights`), whereas a model lists them layer by layer.
        """
        return list(self.block.weights)

    def build(self, input_shape: Any) -> None:
        self.built = True

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Builds the block, before Keras 3 traces `call` to find the shapes of the outputs.

        That trace runs in a `StatelessScope` (keras/src/backend/tensorflow/ops/core.py,
        `compute_output_spec`), which drops all assignments. If the block were built there, any
        values that its `build` assigns to its weights would be lost.
        """
        if not self.block.built:
            private_sharing.build_unnumbered(self.block, *args, **kwargs)
        return super().compute_output_spec(*args, **kwargs)

    def reset_states(self, *args: Any, **kwargs: Any) -> None:
        """Resets the block's recurrent state.

        A Keras 2 model resets only its direct layers that have this method
        (tf_keras/src/engine/training.py, `Model.reset_states`), so it would not reach the block.
        """
        if hasattr(self.block, "reset_states"):
            self.block.reset_states(*args, **kwargs)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        """None, so that Keras leaves the outputs with the masks that the block gave them."""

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
        """A layer with `config` around `block`, whose own `trainable` flags stay as they are.

        The constructor of a frozen layer freezes the block. But parts of the block may have been
        thawed before it was saved, so we create a trainable layer, and then set only its own flag.
        """
        layer = cls(**config | {"block": block, "trainable": True})
        models.set_own_trainable(layer, config.get("trainable", True))
        return layer

    def _around(self, block: Layer) -> "Recompute":
        """A layer with this one's settings, around another block."""
        return self._with_block(block, self.get_config())


def _patch_for_wrappers() -> None:
    private_checkpoints.restore_through_wrappers()
    private_sharing.keep_shared_blocks_whole()


@tf.autograph.experimental.do_not_convert
@contextlib.contextmanager
def _recording() -> Iterator[Callable[[Any], Any]]:
    """Watches the ops of a block. Yields a function through which its outputs must pass."""
    eager = tf.executing_eagerly()
    trains = tracing.recording() and (eager or tf.inside_function() and not tracing.saving())
    # Without a tape nothing is kept for a gradient, so there is nothing to save. And inside another
    # `Recompute`, the outer one is watching these ops already.
    if not trains or saved_tensors.current():
        yield lambda outputs: outputs
        return
    recording = EagerRecording() if eager else GraphRecording()

    with saved_tensors.using(recording), private.watching_ops(recording.on_op):
        yield tf.autograph.experimental.do_not_convert(recording.outputs)
