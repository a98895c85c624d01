"""`Parallel`: separate norm layers that send their statistics in one message.

An all-reduce of a few hundred numbers costs mostly latency, so one for several layers takes about
as long as one for a single layer. This module is the Keras layer, and `dispatch` makes its calls.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, models, saving
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers import lists, modes, nesting
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.parallel import dispatch, private_saving
from tf_syncnorm.layers.recompute import Recompute
from tf_syncnorm.layers.shards import LayerCall

_SPLIT = (
    "{} would become separate layers, one in this `Parallel` and one elsewhere. Only a `.keras` "
    "file keeps such a layer whole: save and load one, or give each layer to one `Parallel` alone."
)


@keras.utils.register_keras_serializable(package="tf_syncnorm")
class Parallel(saving.KeepsFrozenLayers, keras.layers.Layer):
    """Calls each layer on its own input, with one message for all that are synchronised.

    The outputs, gradients and moving statistics are those of calling the layers one by one.
    Only the number of collectives changes: one forward and one backward, in place of two for
    each layer. Use it for layers that do not depend on each other, such as one norm for each
    level of a feature pyramid, or those of an ASPP block's branches.

    A layer that is also used elsewhere in the same model stays one layer in a `.keras` file.
    A clone, a config or an `.h5` file would split it, and is refused.

    >>> layers = [BatchNormalization(momentum=0.0), BatchNormalization(momentum=0.0)]
    >>> inputs = [tf.constant([[1.0], [3.0]]), tf.constant([[0.0, 4.0], [2.0, 6.0]])]
    >>> outputs = Parallel(layers)(inputs, training=True)
    >>> [layer.moving_mean.numpy().tolist() for layer in layers]
    [[2.0], [1.0, 5.0]]

    Args:
        layers: The norm layers, of any widths. One may appear several times. Those that are
            `SyncBatchNormalization` share a message, if they have the same `backend` and
            `replicas_per_group`, and all or none are float64. Any other is simply called. So is
            one with `renorm`, an activity regularizer, or a `call` of its own.
        **kwargs: Those of any Keras layer, such as `name`.

    Call arguments:
        inputs: A list with the input of each layer, which may itself be a list of maps.
        training: Passed on to the layers.
        mask: A list with each layer's mask, or one mask for all. Where the list holds None, the
            layer gets the mask that Keras has propagated, if there is one.
        shortcut: A list with each layer's shortcut, or None for a layer that has none.

    Returns:
        A list with the output of each layer.
    """

    def __init__(self, layers: Sequence[Layer], **kwargs: Any) -> None:
        if not isinstance(layers, list | tuple) or not layers:
            raise ValueError(f"`layers` must be a list of layers. Received: layers={layers!r}")
        for index, layer in enumerate(layers):
            if not isinstance(layer, keras.layers.Layer):
                raise ValueError(
                    f"Entry {index} of `layers` must be a layer, such as "
                    f"`SyncBatchNormalization()`. Received: {layer!r}"
                )
            if _holds_synchronized(layer):
                warnings.warn(
                    f"The norm layers inside entry {index} of `layers`, '{layer.name}', send "
                    "messages of their own. To share one, give `Parallel` the norm layers alone.",
                    stacklevel=2,
                )
        # Each inner layer casts its input to its own dtype. If this layer cast the inputs first, it
        # could round away digits that an inner layer needs.
        super().__init__(**kwargs | {"autocast": False})
        self.layers = list(layers)
        self.supports_masking = True
        private_saving.keep_lists_of_one(self)
        saving.before_older_formats(_check_whole)
        if not self.trainable:
            for layer in self.layers:
                layer.trainable = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keras 2 unpickles a layer without its constructor."""
        saving.before_older_formats(_check_whole)
        super().__setstate__(state)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = self._admit(inputs)
        if KERAS_3 and not self.built and kwargs.get("shortcut") is not None:
            # The list of shortcuts may hold None. To build a layer, Keras 3.8 reads `.shape` from
            # every entry of such a list, and fails (keras/src/layers/layer.py, `get_shapes_dict`).
            # So we build the layer before Keras tries.
            self.build(tf.nest.map_structure(lambda x: tuple(x.shape), inputs))
        return super().__call__(inputs, *args, **kwargs)

    def build(self, input_shape: Any) -> None:
        for index, (layer, shape) in enumerate(zip(self.layers, input_shape, strict=True)):
            if not layer.built:
                with lists.entry(index), tf.name_scope(layer.name):
                    models.build(layer, shape)
        self.built = True

    def call(
        self, inputs: Sequence[Any], training: Any = None, mask: Any = None, shortcut: Any = None
    ) -> list[Any]:
        return self._dispatch(inputs, training, mask, shortcut)

    def compute_output_shape(self, input_shape: Any) -> list[Any]:
        pairs = zip(self.layers, input_shape, strict=True)
        return [layer.compute_output_shape(shape) for layer, shape in pairs]

    def compute_output_spec(self, inputs: Any, *args: Any, **kwargs: Any) -> list[Any]:
        """Asks each inner layer, since Keras 3's default gives every output this layer's dtype.

        See keras/src/layers/layer.py, `Layer.compute_output_spec`.
        """
        return [layer.compute_output_spec(x) for layer, x in zip(self.layers, inputs, strict=True)]

    def compute_mask(self, inputs: Sequence[Any], mask: Any = None) -> list[Any]:
        entries = zip(self.layers, inputs, dispatch.masks(inputs, mask), strict=True)
        return [
            layer.compute_mask(x, own) if layer.supports_masking else None
            for layer, x, own in entries
        ]

    def get_config(self) -> dict[str, Any]:
        """A layer that appears again in `layers` is saved as the index of its first appearance.

        The entry "shared" names the layers that the model also uses outside this `Parallel`. Only a
        `.keras` file can load those as one layer each, so `from_config` refuses them in any other
        case.
        """
        firsts = [self.layers.index(layer) for layer in self.layers]
        layers = [
            nesting.serialize(self.layers[first]) if first == index else first
            for index, first in enumerate(firsts)
        ]
        names = {name for model in private_saving.being_copied() for name in self._shared(model)}
        shared = {"shared": sorted(names)} if names else {}
        return {**super().get_config(), "layers": layers, **shared}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Parallel":
        config = dict(config)
        if (shared := config.pop("shared", None)) and not saving.in_keras_file():
            raise ValueError(_SPLIT.format(list(shared)))
        layers: list[Layer] = []
        for entry in config["layers"]:
            if isinstance(entry, int):
                layers.append(layers[entry])
            else:
                layers.append(nesting.deserialize(entry))
        # The constructor of a frozen `Parallel` freezes all its layers. Some may have been thawed
        # before it was saved, so each gets its own flag back.
        saved = [layer.trainable for layer in layers]
        parallel = cls(**config | {"layers": layers})
        for layer, trainable in zip(layers, saved, strict=True):
            if layer.trainable != trainable:
                layer.trainable = trainable
        return parallel

    def _shared(self, model: Layer) -> list[str]:
        """The names of the layers that the config of `model` holds both here and elsewhere."""
        held = list(_held(model))
        elsewhere = {layer for holder, layer in held if holder is not self}
        return sorted({x.name for x in self.layers if x in elsewhere}) if self in elsewhere else []

    @tf.autograph.experimental.do_not_convert
    def _admit(self, inputs: Any) -> list[Any]:
        """Checks that there is one input for each layer, and prepares each as its layer would."""
        if not isinstance(inputs, list | tuple) or len(inputs) != len(self.layers):
            got = f"a list of {len(inputs)}" if isinstance(inputs, list | tuple) else repr(inputs)
            raise ValueError(
                f"'{self.name}' needs a list with one input for each of its {len(self.layers)} "
                f"layers. Received: {got}"
            )
        admitted = []
        for index, (layer, x) in enumerate(zip(self.layers, inputs, strict=True)):
            with lists.entry(index):
                admitted.append(_admit_entry(layer, x))
        return admitted

    @tf.autograph.experimental.do_not_convert
    def _dispatch(
        self, inputs: Sequence[Any], training: Any, mask: Any, shortcut: Any
    ) -> list[Any]:
        shortcut = [None] * len(inputs) if shortcut is None else shortcut
        if not isinstance(shortcut, list | tuple) or len(shortcut) != len(inputs):
            raise ValueError(
                f"`shortcut` needs a list with an entry for each of the {len(inputs)} inputs: use "
                f"None for one that has none. Received: shortcut={shortcut!r}"
            )
        calls = list(map(LayerCall, self.layers, inputs, dispatch.masks(inputs, mask), shortcut))
        # If `training` is a tensor, `by_flag` makes a `tf.cond`. Inside a branch the flag's value
        # is known, so the layers get a plain False, and need no `tf.cond` of their own.
        off = False if tf.is_tensor(training) else training
        outputs: list[Any] = modes.by_flag(
            training,
            lambda: dispatch.train(calls),
            lambda: [dispatch.call_alone(i, calls, off) for i in range(len(calls))],
        )
        return outputs


def _check_whole(model: Layer, _: bool) -> None:
    """Refuses to write an `.h5` file or a SavedModel that would load one layer as two."""
    for layer in saving.layers(model):
        if isinstance(layer, Parallel) and (shared := layer._shared(model)):
            raise ValueError(_SPLIT.format(shared))


def _held(holder: Layer) -> Iterator[tuple[Layer, Layer]]:
    """A pair (holder, layer) for each layer whose config is nested in that of `holder`.

    We do not look inside a user's own class. As a rule its code creates its layers, and its config
    does not hold them.
    """
    layers = []
    if models.has_graph(holder):
        layers = holder.layers
    elif isinstance(holder, Parallel | Recompute) or models.is_stock(type(holder)):
        layers = models.children(holder)
    for layer in layers:
        yield holder, layer
        yield from _held(layer)


def _admit_entry(layer: Layer, x: Any) -> Any:
    if isinstance(layer, Parallel):
        return layer._admit(x)
    if not hasattr(x, "shape") and not lists.is_list(x):
        raise ValueError(f"It must be a tensor, or a list of them. Received: {x!r}")
    if isinstance(layer, BatchNormalization):
        return layer._admit(x)
    if lists.is_list(x) and isinstance(layer, dispatch.NORMS):
        raise ValueError(
            f"'{layer.name}' takes one tensor: repeat it in `layers`, once for each map. "
            f"Received: a list of {len(x)}"
        )
    return x


def _holds_synchronized(layer: Layer) -> bool:
    """Whether a synchronised norm lies inside `layer`, at any depth."""
    return any(
        getattr(child, "synchronized", False) or _holds_synchronized(child)
        for child in models.children(layer)
    )
