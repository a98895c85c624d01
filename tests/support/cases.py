"""Runs the cases of `tf_syncnorm._commands.cases`, which every backend must pass.

for case in cases(replicas):
    layer = case.layer()                        # under the strategy's scope, if any
    result = step(layer, *case.inputs(rank))    # on each replica
    case.check(rank, result)
"""

import functools
from dataclasses import replace

import tensorflow as tf

from tests.support.helpers import copies
from tf_syncnorm._commands import cases as shipped
from tf_syncnorm._commands.cases import (  # noqa: F401
    MOMENTUM,
    Case,
    assert_close,
    moving_statistics,
    policy,
    rounded,
)
from tf_syncnorm._commands.steps import hide_sizes


def cases(replicas):
    """Those of batch norm. A group norm sends nothing, so it takes no backend."""
    return [case for case in shipped.cases(replicas) if "groups" not in case.options]


def depends_on_the_count(case):
    """Whether more than 2 replicas bring a backend anything new: a real group, or a longer sum."""
    longer = "even", "uneven_images", "last_replica_empty", "mask_far_from_zero", "float16"
    return case.options.get("replicas_per_group", 1) > 1 or case.name in (*longer, "groups_of_1")


def step(layer, x, dy, mask=None, through=lambda call, x: call(x)):
    """Forward and backward. `through` may wrap the layer's call, in a `tf.cond` say."""
    masks = {} if mask is None else {"mask": mask}
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = through(lambda x: layer(x, training=True, **masks), x)
    dx, dweights = tape.gradient(y, [x, layer.trainable_weights], dy)
    dgamma, dbeta = (tf.concat(parts, 0) for parts in dweights)
    moving = moving_statistics(layer, tf.convert_to_tensor)
    return {"y": y, "dx": dx, "dgamma": dgamma, "dbeta": dbeta, **moving}


def step_with_unknown_sizes(layer, x, dy, mask=None, axes=None):
    """`step`, traced as by `fit`: without the sizes of `axes`, or of any but the channels."""
    return step(layer, *(hide_sizes(t, layer.axis, axes) for t in (x, dy)), mask)


def run_on_strategy(strategy, case, wrap=lambda function: function, step=step, **options):
    """Runs `case` on this process's replicas. Returns {rank: result}.

    `wrap` may be `tf.function`; `options` go to `Case.layer`.
    """
    with strategy.scope():
        layer = case.layer(**options)
    ranks = []

    def inputs(context):
        ranks.append(context.replica_id_in_sync_group)
        return case.inputs(ranks[-1])

    values = strategy.experimental_distribute_values_from_function(inputs)

    def run(values):
        return strategy.run(lambda *own: step(layer, *own), values)

    results = strategy.experimental_local_results(wrap(run)(values))
    if len(results) < len(case.xs):  # Groups within a worker move their statistics as a step ends.
        for name, values in moving_statistics(layer, copies).items():
            for result, copy in zip(results, values, strict=True):
                result[name] = copy
    return dict(zip(ranks, results, strict=True))


def find(name, replicas=2):
    """A copy of one case, which the caller may change."""
    return replace(_by_name(replicas)[name])


@functools.cache
def _by_name(replicas):
    return {case.name: case for case in cases(replicas)}
