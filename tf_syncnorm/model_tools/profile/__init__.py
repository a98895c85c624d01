"""What a model costs: parameters, FLOPs, and the collectives of its normalisation.

`trace` traces one training step and collects its messages, `flops` counts the work in that graph,
and `sharing` finds the layers whose messages could be joined.
"""

import math

from tf_syncnorm import backends
from tf_syncnorm._compat import keras  # noqa: F401 (for the example)
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.model_tools.profile.report import ProfileReport, ProfileRow
from tf_syncnorm.model_tools.profile.trace import Trace
from tf_syncnorm.model_tools.shared import tree, variables


def profile(model: Layer) -> ProfileReport:
    """Returns the costs of a built model, for each layer and in total.

    The model is traced and never run, so there is no collective and no change of state, and
    one rank can call this alone.

    >>> layers = [keras.Input([8]), keras.layers.Dense(4), BatchNormalization()]
    >>> report = profile(keras.Sequential(layers))
    >>> report.parameters, report.flops, report.collectives, report.bytes
    (52, 72, 2, 128)

    Args:
        model: A built model or layer.

    Returns:
        A report that prints as a table. It and each of its `layers` have:
        parameters: The number of values in the weights, trainable or not.
        flops: For one sample's forward pass: 2 for each multiply-add of a convolution or a
            matrix product, and 2 for each value that is normalised. None if the input's size
            is not known.
        collectives: The all-reduces of batch norm in a training step on several replicas.
        bytes: The size of the tensors that one replica hands to them. A message that several
            layers share is counted for the first of them.

        The report also has `independent`: sets of synchronised layers, by name, that do not
        depend on each other and could share a message.
    """
    found = tree.layer_paths(model)
    backends.horovod.refuse_own_layer(found, "profile")
    trace = Trace(model, list(found))
    rows = []
    counted: set[int] = set()
    for layer in found:
        own = {id(w): w for w in variables.own(layer, layer.weights) if id(w) not in counted}
        counted |= own.keys()
        parameters = sum(math.prod(weight.shape) for weight in own.values())
        work, sent = trace.multiply_adds[layer] / trace.samples, trace.messages[layer]
        if tree.is_leaf(layer) or parameters or work:
            kind = ("Sync" if type(layer) is BatchNormalization else "") + type(layer).__name__
            flops = None if math.isnan(work) else round(2 * work)
            size = sum(int(x.shape.num_elements() or 0) * x.dtype.size for x in sent)
            rows.append(
                ProfileRow(tree.name(found, layer), kind, parameters, flops, len(sent), size)
            )
    known = [row.flops for row in rows if row.flops is not None]
    return ProfileReport(
        tuple(rows),
        sum(row.parameters for row in rows),
        sum(known) if len(known) == len(rows) else None,
        sum(row.collectives for row in rows),
        sum(row.bytes for row in rows),
        tuple(tuple(tree.name(found, x) for x in alike) for alike in trace.independent),
    )
