"""Makes a copy of a model that holds nothing of this package.

`unwrap` copies the model with Keras's layers in place of ours, and `fold`, if asked, copies that
again without its batch norms. Both build on `copying`. `norms` makes the single layers, and
`refusals` lists what cannot be done.
"""

from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers.arguments import check_flag
from tf_syncnorm.model_tools.shared import rewiring, tree
from tf_syncnorm.model_tools.strip.fold import Folding
from tf_syncnorm.model_tools.strip.unwrap import Unwrapping


def strip(model: Layer, fold: bool = False) -> Layer:
    """A new model without our layers, which gives the same outputs at inference.

    Its files open where this package is not installed. Each norm layer becomes Keras's own, and
    its shortcut and activation become layers again. `Recompute` and `Parallel` give way to the
    layers that they hold, and a call on a list of maps becomes one call for each map.

    What would remain ours, or what Keras's layers would compute differently, is refused by name.
    Examples are our layer inside a block with its own `call`, and a group norm with a mask. Only
    masks that arise inside `model` are seen, so strip the model that makes them.

    >>> import tensorflow as tf
    >>> import tf_syncnorm as sn
    >>> layers = [tf.keras.layers.Dense(4), sn.SyncBatchNormalization(activation="relu")]
    >>> model = tf.keras.Sequential([tf.keras.Input([2]), *layers])
    >>> [type(layer).__name__ for layer in strip(model).layers]
    ['Dense', 'BatchNormalization', 'Activation']
    >>> [type(layer).__name__ for layer in strip(model, fold=True).layers]
    ['Dense', 'Activation']

    Args:
        model: A built functional or Sequential model, which may hold others. It is not changed.
        fold: True folds each batch norm into the convolution or `Dense` layer before it, if that
            has no activation and nothing else reads its output. The result is for inference only.

    Returns:
        A plain functional or Sequential model with copies of the weights. It is not compiled.
    """
    found, fold = tree.layer_paths(model), check_flag("fold", fold)
    if why := rewiring.obstacle(model):
        raise ValueError(
            f"`model` must be a built functional or Sequential model, but '{model.name}' {why}. "
            "Build it, or strip a model inside it, or write a SavedModel with `model.export`, "
            f"which runs without this package. Received: model={model!r}"
        )
    plain = Unwrapping(found).run()
    return Folding(tree.layer_paths(plain)).run() if fold else plain
