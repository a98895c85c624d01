"""Replaces each call of one of our layers by calls of Keras's own."""

import inspect
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, models
from tf_syncnorm._compat.masks import attached_mask
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers import lists
from tf_syncnorm.layers.epilogue import activation_of
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.layers.parallel import Parallel
from tf_syncnorm.layers.parallel.dispatch import options_for
from tf_syncnorm.layers.recompute import Recompute
from tf_syncnorm.layers.shards import LayerCall
from tf_syncnorm.model_tools.shared import masks, private_graphs, rewiring, tree
from tf_syncnorm.model_tools.shared.private_graphs import Node
from tf_syncnorm.model_tools.shared.tree import OURS
from tf_syncnorm.model_tools.strip import norms, refusals
from tf_syncnorm.model_tools.strip.copying import Apply, Copying


class Unwrapping(Copying):
    """Copies a model, with Keras's own layers in place of ours.

    A norm becomes up to four layers: the stock norm, a cast, an addition and the activation.
    `Parallel` and `Recompute` vanish, and the layers inside them join the model around them.
    """

    def __init__(self, found: tree.Found) -> None:
        super().__init__(found)
        # The ids of the tensors that may have a mask. Those of the new model are added as they are
        # made.
        self._masked = masks.masked(self.model)
        self._pinned = refusals.pinned(self.model)
        self._activations: dict[Layer, Layer] = {}

    def run(self) -> Layer:
        refusals.check_nothing_remains(self.found)
        return super().run()

    def copy_node(
        self, apply: Apply, node: Node, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        old, new = (
            private_graphs.flatten((node.args, node.kwargs)),
            private_graphs.flatten((args, kwargs)),
        )
        self._masked |= {id(x) for was, x in zip(old, new, strict=True) if id(was) in self._masked}
        # The identities that `fuse` has added only keep the order of a weights file, so we drop
        # them.
        if node.layer.name.startswith(rewiring.PADDING) and private_graphs.is_identity(node.layer):
            return args[0]
        return self._call(apply, node.layer, args, kwargs, moved=False)

    def _call(
        self, apply: Apply, layer: Any, args: Sequence[Any], kwargs: dict[str, Any], moved: bool
    ) -> Any:
        """Adds the calls that replace one call of `layer`, and returns their outputs.

        `moved` says that `layer` comes out of a `Parallel` or a `Recompute`. It then joins a model
        in which another layer may have its name already.
        """
        if type(layer) is Recompute:
            return self._call(apply, layer.block, args, kwargs, moved=True)
        if type(layer) is Parallel:
            return self._parallel(apply, layer, **_by_name(layer, args, kwargs))
        # A Sequential model that was only ever called inside another layer may have no graph to
        # copy. Its layers are called one after the other.
        if type(layer) is keras.Sequential and not models.has_graph(layer):
            given = _by_name(layer, args, kwargs)
            x, mask = given["inputs"], given.get("mask")
            for inner in layer.layers:
                options = options_for(LayerCall(inner, x, mask, None), given.get("training"))
                reached = self._may_have_mask(x, mask)
                x, mask = self._call(apply, inner, [x], options, moved=True), None
                if masks.may_give(inner, reached, self._masked):
                    self._masked |= set(map(id, private_graphs.flatten(x)))
            return x
        taken = moved and self.names[layer.name] > 1 and layer not in self.copies
        name = self.fresh(layer.name) if taken else layer.name
        if type(layer) in OURS:
            return self._norm(apply, layer, name, **_by_name(layer, args, kwargs))
        return apply(self.copy(layer, name), *args, **kwargs)

    def _parallel(
        self,
        apply: Apply,
        layer: Parallel,
        inputs: Sequence[Any],
        training: Any = None,
        mask: Any = None,
        shortcut: Any = None,
    ) -> list[Any]:
        shortcuts = [None] * len(inputs) if shortcut is None else shortcut
        calls = map(LayerCall, layer.layers, inputs, lists.masks(inputs, mask), shortcuts)
        return [
            self._call(apply, call.layer, [call.inputs], options_for(call, training), moved=True)
            for call in calls
        ]

    def _norm(
        self,
        apply: Apply,
        layer: Layer,
        name: str,
        inputs: Any,
        training: Any = None,
        mask: Any = None,
        shortcut: Any = None,
    ) -> Any:
        """Replaces a call of one of our norms, on one map or on a list of them."""
        if layer not in self.copies:
            self._replace(layer, name)
        if not lists.is_list(inputs):
            return self._one_map(apply, LayerCall(layer, inputs, mask, shortcut), training)
        if len(inputs) > 1 and layer in self._pinned:
            raise refusals.error(self.found, {refusals.ONE_BATCH: [layer]})
        shortcuts = [None] * len(inputs) if shortcut is None else shortcut
        calls = map(LayerCall, [layer] * len(inputs), inputs, lists.masks(inputs, mask), shortcuts)
        return [self._one_map(apply, call, training) for call in calls]

    def _replace(self, layer: Layer, name: str) -> None:
        """Creates the stock norm and the activation layer that all calls of `layer` will share.

        If `layer` gives an output of a model, its name goes to whichever new layer comes last.
        """
        if why := refusals.of_weights(layer):
            raise refusals.error(self.found, {why: [layer]})
        final, activates = layer in self.final, activation_of(layer) is not None
        if activates:
            last = layer.name if final else self.fresh(f"{name}_activation")
            self._activations[layer] = norms.activation_layer(layer, last)
        calls = (_by_name(layer, call.args, call.kwargs) for call in private_graphs.calls(layer))
        adds = layer._has_had_a_shortcut or any("shortcut" in call for call in calls)
        if final and (activates or adds or norms.needs_float32(layer)):
            name = self.fresh(f"{name}_norm")
        self.copies[layer] = new = norms.stock_layer(layer, name)
        self.fills.append(lambda: norms.fill(layer, new))

    def _one_map(self, apply: Apply, call: LayerCall, training: Any) -> Any:
        """Adds the stock norm, and what follows it, for a single map."""
        layer, x, mask, shortcut = call
        new, masked = self.copies[layer], self._may_have_mask(x, mask)
        if why := refusals.of_call(call, masked, layer in self._pinned):
            raise refusals.error(self.found, {why: [layer]})
        options = {} if mask is None else {"mask": mask}
        if isinstance(layer, GroupNormalization):
            y = apply(new, x, **({} if KERAS_3 else options))
        else:
            y = apply(new, x, **options, **({} if training is None else {"training": training}))
        # The stock norm runs in float32 here. Keras casts a layer's input to the layer's dtype, so
        # an identity serves to cast the result back.
        if norms.needs_float32(layer):
            y = apply(
                private_graphs.identity(self.fresh(f"{layer.name}_cast"), layer.compute_dtype), y
            )
        if shortcut is not None:
            y = self._add(apply, call, y, masked)
        if layer in self._activations:
            y = apply(self._activations[layer], y)
        if masked:
            self._masked.add(id(y))
        return y

    def _add(self, apply: Apply, call: LayerCall, y: Any, masked: bool) -> Any:
        """`y + shortcut`, with the mask that our layer would give its output.

        Our layer passes on the mask of its input, and ignores the shortcut's. Keras's `Add` merges
        the two (keras/src/layers/merging/base_merge.py, `Merge.compute_mask`). So on Keras 2 we
        take the mask off the shortcut first. On Keras 3 we add with an op, which drops both, and
        attach the input's again.
        """
        layer, x, mask, shortcut = call
        other = self._may_have_mask(shortcut)
        if not KERAS_3 and other:
            shortcut = tf.identity(shortcut)  # An op drops the mask.
        if not (KERAS_3 and (masked or other)):
            name = self.fresh(f"{layer.name}_add")
            return apply(keras.layers.Add(name=name, dtype=layer.dtype_policy.name), [y, shortcut])
        y += shortcut if shortcut.dtype == y.dtype else keras.ops.cast(shortcut, y.dtype)
        if mask is None or not norms.passes_given_mask_on():
            mask = attached_mask(x)
        return y if mask is None else self.with_mask(apply, y, mask)

    def _may_have_mask(self, inputs: Any, mask: Any = None) -> bool:
        return lists.has_mask(mask) or any(
            id(x) in self._masked for x in private_graphs.flatten(inputs)
        )


def _by_name(layer: Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call that are not None."""
    given = inspect.signature(layer.call).bind(*args, **kwargs).arguments
    return {name: value for name, value in given.items() if value is not None}
