"""Makes a wrapper invisible to `tf.train.Checkpoint`, through private parts of TensorFlow.

A checkpoint finds each variable by the attributes that lead to it, and silently skips one whose
path has changed. So a wrapper is written as if it were its block, and its block is restored in its
place. Release 0.3.0 wrote the wrapper itself, with the block under the attribute `block`.
"""

from typing import Any

from tf_syncnorm._compat import keras, names, patches
from tf_syncnorm.layers.recompute.repeatable import in_order


class Transparent:
    """A layer that stands for the one in its attribute `block`."""

    block: Any
    _around: Any  # Makes one like it around another block.

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> Any:
        owner: Any = self.block if save_type == "checkpoint" else super()
        return owner._trackable_children(save_type, **kwargs)


def unwrapped(layer: Any) -> Any:
    return unwrapped(layer.block) if isinstance(layer, Transparent) else layer


def _bind(usual: Any, position: Any, args: Any, kwargs: Any) -> Any:
    """`position` is a node of the checkpoint, which is about to be paired with an object."""
    layer = args[0] if args else kwargs["trackable"]
    wrapped = isinstance(layer, Transparent)
    while isinstance(layer, Transparent):
        layer = layer.block
        nodes = position.checkpoint.object_graph_proto.nodes
        if _is_wrapper_of(layer, nodes, position.proto_id):
            position._proto_id = _children(nodes[position.proto_id])["block"]
    if isinstance(layer, keras.layers.Layer):
        _check_paired_once(layer, wrapped, position)
    return usual(layer)


def _is_wrapper_of(block: Any, nodes: Any, index: int) -> bool:
    """Whether that node is a wrapper, and not a block that has an attribute `block` of its own."""
    if (inner := _children(nodes[index]).get("block")) is None:
        return False
    if _variables(nodes, index) != _variables(nodes, inner):
        return False
    own = unwrapped(block)._trackable_children().get("block")
    return own is None or _is_wrapper_of(own, nodes, inner)


def _check_paired_once(layer: Any, wrapped: bool, position: Any) -> None:
    """Refuses a checkpoint whose layers are numbered otherwise than the model's.

    A checkpoint knows a model's layers by their position. A block that is called both in a wrapper
    and outside it takes two positions, where the plain model had one, so all later layers would get
    the wrong weights.
    """
    paired = vars(position.checkpoint).setdefault("syncnorm_layers", {})
    children = _children(position.object_proto)
    earlier, was_wrapped = paired.setdefault(id(layer), (children, wrapped))
    if (wrapped or was_wrapped) and earlier != children:
        raise ValueError(
            f"The checkpoint numbers its layers differently, because '{layer.name}' is now in a "
            "`Recompute` and also used outside it. Restore the plain model first, and wrap its "
            "blocks afterwards. Or make all calls of that block through one `Recompute`."
        )


def _children(node: Any) -> dict[str, int]:
    return {child.local_name: child.node_id for child in node.children}


def _variables(nodes: Any, index: int) -> set[int]:
    reached = in_order([index], lambda own: _children(nodes[own]).values())
    return {own for own in reached if nodes[own].attributes}


@names.in_tensorflow("checkpoint.restore", "_proto_id")
@names.in_tensorflow("checkpoint.trackable_view", "_trackable_children")
def restore_through_wrappers() -> None:
    """Patches TensorFlow for the first wrapper. A program that has none restores as ever."""
    patches.wrap("tensorflow.python.checkpoint.restore", "CheckpointPosition.bind_object", _bind)
