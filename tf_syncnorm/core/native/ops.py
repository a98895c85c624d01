"""The four steps of `seam.py` as one native op each. `src/ops.cc` defines the ops."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import effects, placement
from tf_syncnorm.core import headers, ordinary
from tf_syncnorm.core.headers import Header
from tf_syncnorm.core.messages import Codec, Sums
from tf_syncnorm.core.native import library
from tf_syncnorm.core.seam import (
    Activation,
    Applied,
    Gradients,
    LocalGradients,
    Maybe,
    Norm,
    Plan,
    Reply,
    Upstream,
)

_UNSAVEABLE = (
    "This trace, made under a gradient tape, holds tf_syncnorm's native ops, which no file may "
    "hold. Save the `tf.function` itself, with an `input_signature`, in place of its concrete "
    "function."
)
_CONVOLUTIONS = "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Conv2DBackpropInput"


def fits(norm: Norm) -> bool:
    """Whether the native ops can compute `norm`. For one, its channel axes must be neighbours."""
    return (
        norm.maps[0].dtype in (tf.float32, tf.float16, tf.bfloat16)
        and norm.width > 0
        and norm.channels[-1] - norm.channels[0] == len(norm.channels) - 1
        and all(mask is None or mask.dtype == tf.bool for mask in norm.masks)
    )


def statistics(norm: Norm, plan: Plan, header: Header | None) -> tf.Tensor:
    shared = isinstance(plan.codec, Sums)
    message = library.load().ops.sync_norm_statistics(
        **_common(norm, plan, header),
        masks=_masks(norm),
        M=tf.float64 if shared else tf.float32,
        # If XLA is handed a trace that holds native ops, it refuses this one first, and its error
        # shows the op's name. So the name tells the user the cure.
        name="syncnorm_needs_jit_compile_False",
    )
    return _with_shape(message, norm, plan, header, 3 if shared else 4)


def apply(norm: Norm, plan: Plan, reply: Reply) -> Applied:
    ops, moving = library.load().ops, norm.moving
    arguments = _common(norm, plan, reply.header) | _weights(norm) | _reply(reply)
    if moving and (handles := placement.handles_here(moving.variables)):
        found = ops.sync_norm_apply_and_move(**arguments, rate=moving.rate, moving=handles)
    else:
        found = ops.sync_norm_apply(**arguments)
        if moving:
            moving.update(ordinary.received(norm, plan, reply)[1])
    found.new_moments.set_shape([4, *norm.shape])
    return Applied(_probed(norm, found.out), found.new_moments, _scalar(found.matched))


def backward_sums(
    norm: Norm, plan: Plan, upstream: Upstream, header: Header | None
) -> LocalGradients:
    message, dgamma, dbeta = library.load().ops.sync_norm_backward_sums(
        **_common(norm, plan, header) | _backward(norm, upstream),
        dmoments=_listed(upstream.dmoments),
        forward_total=_listed(header and header.forward_total),
    )
    return LocalGradients(_with_shape(message, norm, plan, header, 2), _only(dgamma), _only(dbeta))


def backward_apply(norm: Norm, plan: Plan, upstream: Upstream, reply: Reply) -> Gradients:
    dxs, dshortcuts, matched = library.load().ops.sync_norm_backward_apply(
        **_common(norm, plan, reply.header) | _backward(norm, upstream) | _reply(reply)
    )
    dshortcuts = _probed(norm, dshortcuts)
    # With no activation, a shortcut's gradient is dy itself, and the op was not given the
    # shortcuts.
    if norm.shortcuts and not norm.activation:
        dshortcuts = upstream.dys
    return Gradients(_probed(norm, dxs), [None] * len(dxs), dshortcuts, _scalar(matched))


def _probed(norm: Norm, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """`outputs`, each followed by a probe if grappler may move this model to channels first.

    A probe is a `BiasAdd` that makes grappler convert the ops after it too. `src/layout_pass.h`
    explains that, and removes the probes before the graph runs.
    """
    x, rank = norm.maps[0], norm.maps[0].shape.rank
    if (
        tf.executing_eagerly()
        or not tf.is_symbolic_tensor(x)
        or (x.dtype, norm.channels) != (tf.float32, (rank - 1,))
        or rank not in (4, 5)
        or _masks(norm)
        or not placement.device().startswith("GPU")
        or not any(op.type in _CONVOLUTIONS for op in x.graph.get_operations())
    ):
        return outputs
    # Grappler would remove an addition of zeros before its layout pass
    # (`ConstantFolding::SimplifyArithmeticOperations`).
    bias = tf.constant([1e-30] * norm.width)
    return [tf.nn.bias_add(y, bias, name="syncnorm_layout_probe") for y in outputs]


def _common(norm: Norm, plan: Plan, header: Header | None) -> dict[str, Any]:
    """The inputs and attributes that all four ops take."""
    effects.forbid_saving(_UNSAVEABLE)
    swish, leak, cap = norm.activation or Activation()
    slot = header.watch.slot if header and header.watch else 0
    return {
        "x": norm.maps,
        "position": _listed(plan.codec.position) if isinstance(plan.codec, Sums) else [],
        "header": [tf.constant([*header.values, slot])] if header else [],
        "shared": isinstance(plan.codec, Sums),
        "first_axis": norm.channels[0],
        "last_axis": norm.channels[-1],
        "groups": norm.groups,
        "start": plan.start,
        "width": plan.message_width,
        "epsilon": norm.epsilon,
        "activation": 0 if norm.activation is None else 1 + swish,
        "leak": leak,
        "cap": cap,
    }


def _weights(norm: Norm) -> dict[str, Any]:
    return {"shortcuts": norm.shortcuts, "gamma": _listed(norm.gamma), "beta": _listed(norm.beta)}


def _backward(norm: Norm, upstream: Upstream) -> dict[str, Any]:
    """The inputs of both backward ops. They need the shortcuts only to compute z again."""
    weights = _weights(norm if norm.activation else norm._replace(shortcuts=()))
    return weights | {"masks": _masks(norm), "dy": upstream.dys, "moments": upstream.moments}


def _reply(reply: Reply) -> dict[str, Any]:
    return {"total": reply.total, "sent": [reply.sent] if reply.header else []}


def _masks(norm: Norm) -> list[tf.Tensor]:
    """The masks as an op's list. That cannot hold None, so a scalar stands for no mask."""
    if all(mask is None for mask in norm.masks):
        return []
    return [tf.constant(True) if mask is None else mask for mask in norm.masks]


def _with_shape(
    message: tf.Tensor, norm: Norm, plan: Plan, header: Header | None, parts: int
) -> tf.Tensor:
    """Sets the static shape, which the op does not infer. A channel has `parts` values."""
    if not isinstance(plan.codec, Sums):
        message.set_shape([parts, *norm.shape])
        return message
    position = [1] if plan.codec.position is None else tf.get_static_value(plan.codec.position)
    start = headers.SIZE if header else 0
    message.set_shape([None if position is None else start + parts * position[0] * norm.width])
    return message


def _listed(tensor: Maybe) -> list[tf.Tensor]:
    """An op has no optional inputs, so it takes a list of one tensor or none."""
    return [] if tensor is None else [tensor]


def _only(tensors: Sequence[tf.Tensor]) -> Maybe:
    return tensors[0] if tensors else None


def _scalar(tensors: Sequence[tf.Tensor]) -> Maybe:
    for tensor in tensors:
        tensor.set_shape([])
    return _only(tensors)


# A second derivative differentiates the backward pass. While a graph is traced, nothing says
# whether one will be asked for later, so the native backward ops need gradients. These build the
# same step again from ordinary ops, on the same inputs, and let TensorFlow differentiate that.

_BACKWARD = "x", "position", "header", "masks", "shortcuts", "gamma", "beta", "dy", "moments"


@tf.RegisterGradient("SyncNormBackwardSums")
def _differentiate_sums(op: tf.Operation, *incoming: Maybe) -> list[Maybe]:
    def in_ordinary_ops(
        norm: Norm, plan: Plan, upstream: Upstream, given: dict[str, Any]
    ) -> list[tf.Tensor]:
        upstream = upstream._replace(dmoments=_only(given["dmoments"]))
        message, dgamma, dbeta = ordinary.backward_sums(norm, plan, upstream, None)
        message = tf.pad(message, [[headers.SIZE, 0]]) if given["header"] else message
        return [message, *_listed(dgamma), *_listed(dbeta)]

    return _differentiate(op, (*_BACKWARD, "dmoments", "forward_total"), in_ordinary_ops, incoming)


@tf.RegisterGradient("SyncNormBackwardApply")
def _differentiate_apply(op: tf.Operation, *incoming: Maybe) -> list[Maybe]:
    def in_ordinary_ops(
        norm: Norm, plan: Plan, upstream: Upstream, given: dict[str, Any]
    ) -> list[tf.Tensor]:
        total = given["total"][0][headers.SIZE if given["header"] else 0 :]
        found = ordinary.backward_apply(norm, plan, upstream, Reply(total, total, None))
        return [*found.dxs, *found.dshortcuts]

    return _differentiate(op, (*_BACKWARD, "total", "sent"), in_ordinary_ops, incoming)


def _differentiate(
    op: tf.Operation,
    names: Sequence[str],
    in_ordinary_ops: Callable[..., list[tf.Tensor]],
    incoming: Sequence[Maybe],
) -> list[Maybe]:
    """The gradients of a backward op's inputs, given those of its outputs.

    `names` are the op's arguments, in their order. They rebuild the `Norm` and the `Plan` from
    which the op was made, and `in_ordinary_ops` computes its outputs from those.
    """
    attribute, counts = op.get_attr, {"dy": op.get_attr("Nx"), "moments": 1, "total": 1}
    # One tensor may be several of the inputs, such as x and a shortcut. `tf.gradients` would give
    # each of them the sum of both gradients, so each input gets a copy of its own.
    inputs = [tf.identity(x) if x.dtype.is_floating else x for x in op.inputs]
    rest = iter(inputs)
    given = {n: [next(rest) for _ in range(counts.get(n) or attribute(f"N{n}"))] for n in names}
    masks = [mask if mask.shape.rank else None for mask in given["masks"]]
    activation = Activation(attribute("activation") == 2, attribute("leak"), attribute("cap"))
    norm = Norm(
        given["x"],
        masks or [None] * len(given["x"]),
        tuple(range(attribute("first_axis"), attribute("last_axis") + 1)),
        attribute("epsilon"),
        _only(given["gamma"]),
        _only(given["beta"]),
        attribute("groups"),
        given["shortcuts"],
        activation if attribute("activation") else None,
    )
    codec = Sums(_only(given["position"])) if attribute("shared") else Codec()
    plan = Plan(codec, attribute("start"), attribute("width"), xla=False)
    sources = [x for x in inputs if x.dtype.is_floating]
    outputs = in_ordinary_ops(norm, plan, Upstream(given["moments"][0], given["dy"], None), given)
    pairs = [(y, dy) for y, dy in zip(outputs, incoming, strict=False) if dy is not None]
    targets, dtargets = zip(*pairs, strict=True)
    found = iter(tf.gradients(list(targets), sources, list(dtargets)))
    return [next(found) if x.dtype.is_floating else None for x in inputs]
