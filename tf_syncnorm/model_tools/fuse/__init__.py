"""Makes a model whose norm layers hold the additions and activations that follow them.

A norm can add a shortcut and apply an activation inside its own kernels, which saves memory and
time. `units` finds the places where it may, and `rebuild` builds the new model.
"""

import functools
import warnings
from collections import defaultdict

import tensorflow as tf

from tf_syncnorm._compat.models import Layer, is_stock, strategy_of
from tf_syncnorm.model_tools.fuse import rebuild, units
from tf_syncnorm.model_tools.fuse.units import Unit
from tf_syncnorm.model_tools.shared import masks, private_copies, private_graphs, rewiring, tree
from tf_syncnorm.model_tools.shared.tree import OURS

# The result is a plain `keras.Model`. If a subclass overrides one of these methods, the result
# would lack that code, and so compute or train differently.
_BEHAVIOUR = (
    *rewiring.INFERENCE,
    *("compute_loss", "compute_metrics", "fit", "evaluate", "train_step", "test_step"),
)
_SHORTCUT_COMES_LATER = (
    "with its shortcut it would change places in weights files, unless the shortcut is the first "
    "input of the `Add`"
)


def fuse(model: Layer) -> Layer:
    """A new model whose norm layers have taken in the `Add` and the activation after them.

    It shares the weights of `model`, which stays usable, and gives the same outputs and
    gradients. Freezing or converting a norm layer of one model does the same to the other's.
    Either model loads the other's weights files. The new model has the strategy of `model`, and
    is not compiled.
    On Keras 3, a `tf.train.Checkpoint` counts weightless layers too, so it fits only the kind
    of model that wrote it: save and restore `model`, and the new one follows.

    An addition or activation stays a layer of its own if anything else reads the value before
    it, or if fusing would change a dtype, a mask, a broadcast or a regularizer. A warning names
    the parts that hold our norm layers and could not be fused, such as a block with its own
    `call`. Only masks that arise inside `model` are seen, so fuse the model that makes them.

    >>> import tf_syncnorm as sn
    >>> x = tf.keras.Input([4])
    >>> y = sn.SyncBatchNormalization(name="norm")(x)
    >>> y = tf.keras.layers.ReLU()(tf.keras.layers.Add()([x, y]))
    >>> model = tf.keras.Model(x, tf.keras.layers.Dense(1, name="head")(y))
    >>> [layer.name for layer in fuse(model).layers[1:]]
    ['norm', 'head']

    Args:
        model: A built functional or Sequential model, which may hold others.

    Returns:
        A plain functional or Sequential model. It has new norm layers where they have taken
        something in, and shares all other layers with `model`.
    """
    found = tree.layer_paths(model)
    if why := _obstacle(model, nested=False):
        raise ValueError(
            f"`model` must be a built functional or Sequential model, but '{model.name}' {why}. "
            "Build it, or fuse a model inside it, or give the norm layers `activation=` and "
            f"`shortcut=` in its code. Received: model={model!r}"
        )
    if not any(isinstance(layer, OURS) for layer in found):
        raise ValueError(
            f"'{model.name}' has no `SyncBatchNormalization` or `sn.GroupNormalization` layer to "
            "fuse: call `sn.convert` on it first."
        )
    fusion = _Fusion(model, found)
    with _strategy(model).scope():  # `fit` runs on the strategy under which a model was created.
        fused = fusion.of(model) or rebuild.rebuild(model, [], {}) or model
    if fusion.left:
        left = {why: {x: found[x] for x in layers} for why, layers in fusion.left.items()}
        parts = (f"\n  {tree.listed(layers)}: {why}." for why, layers in left.items())
        warnings.warn(f"These parts are not fully fused.{''.join(parts)}", stacklevel=2)
    return fused


def _strategy(model: Layer) -> tf.distribute.Strategy:
    """The strategy that `model` was created under, or else the one that holds its weights.

    A model that was created under none reports whichever strategy is current, which tells us
    nothing.
    """
    own = model.distribute_strategy
    return strategy_of(model) if own is tf.distribute.get_strategy() else own


def _obstacle(model: Layer, nested: bool) -> str | None:
    """Why no plain model can stand for `model`, or None. `nested` says that it is inside another.

    The fused model must load the weights files of the original. So beyond behaving alike, it must
    give each weight the same key in such a file.
    """
    if why := rewiring.obstacle(model, _BEHAVIOUR):
        return why
    if nested and not is_stock(type(model)):
        return "is a subclass, whose name is a key in weights files"
    if name := private_graphs.key_attribute(model):
        return f"holds layers in `{name}`, which Keras 2 makes a key in weights files"
    if private_graphs.has_extras(model):
        return "has weights, losses or metrics outside its layers"
    return None


class _Fusion:
    """The work on one model and those inside it.

    Attributes:
        left: The parts that stay unfused, listed under the reason that the warning will give.
    """

    def __init__(self, model: Layer, found: dict[Layer, list[tree.LayerPath]]) -> None:
        self.left = defaultdict[str, list[Layer]](list)
        self._masked = masks.masked(model)
        self._done: dict[Layer, Layer | None] = {}
        # The norms that may be fused. Every model on the way to one must be built anew.
        self._norms = set()
        obstacle = functools.cache(lambda holder: _obstacle(holder, nested=True))
        for norm in (layer for layer in found if isinstance(layer, OURS)):
            on_the_way = (holder for path in found[norm] for holder in path[1:-1])
            if closed := next(filter(obstacle, on_the_way), None):
                self.left[f"it {obstacle(closed)}"].append(closed)
            elif type(norm) not in OURS:
                self.left["it is a subclass of our layer"].append(norm)
            elif len({path[-2] for path in found[norm]}) > 1:
                self.left["several models share it"].append(norm)
            else:
                self._norms.add(norm)
        # The models that hold those norms, at any depth.
        self._open = {
            holder for norm in self._norms for path in found[norm] for holder in path[:-1]
        }

    def of(self, model: Layer) -> Layer | None:
        """The fused model, or None if nothing in it changes."""
        if model in self._open and model not in self._done:
            self._done[model] = self._fuse(model)
        return self._done.get(model)

    def _fuse(self, model: Layer) -> Layer | None:
        """Fuses the models inside `model`, and then its own norms if the order can be kept."""
        nested = {layer: fused for layer in model.layers if (fused := self.of(layer))}
        if chosen := self._units(model):
            made = {norm: private_copies.tied_copy(norm) for norm in chosen}
            for norm, copy in made.items():
                copy._set_activation(units.activation(chosen[norm][0]))
            calls = [unit for own in chosen.values() for unit in own]
            if fused := rebuild.rebuild(model, calls, nested | made):
                return fused
            self.left["its layers would change places in weights files"].append(model)
        return rebuild.rebuild(model, [], nested) if nested else None

    def _units(self, model: Layer) -> dict[Layer, list[Unit]]:
        """For each norm of `model` that will take something in, a unit for each of its calls."""
        nodes, order = private_graphs.nodes(model), rebuild.stateful(model.layers)
        outputs = private_graphs.flatten(private_graphs.ends(model)[1])
        found = units.find(nodes, outputs, self._norms, self._masked)
        # Two norms may feed one addition, as in a ResNet block with a projection. The one that
        # takes it in must run after the other, so only the later one can do so and keep its place
        # among the layers. That is why we go from the last layer to the first.
        taken, chosen = set(), {}
        for norm in (layer for layer in reversed(model.layers) if layer in found):
            own = []
            for unit in found[norm]:
                if unit.add and id(unit.add) in taken:
                    unit = Unit(unit.norm)
                elif unit.add and not rebuild.keeps_order(unit, nodes, order):
                    self.left[_SHORTCUT_COMES_LATER].append(norm)
                    unit = Unit(unit.norm)
                taken.add(id(unit.add))
                own.append(unit)
            own = units.agreed(own)
            if any(unit.add or unit.activation for unit in own):
                chosen[norm] = own
        return chosen
