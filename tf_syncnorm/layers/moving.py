"""Updates the moving statistics after a training call.

There are three ways. As a rule, the native op that normalises also writes the new values, which
saves launching several small ops for each layer. Where that would bypass something that `assign`
does, ordinary ops compute and assign them. And where the replicas form groups that do not wait for
each other, the update is put off until the groups' moments have been averaged.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat.weights import owner_of, stateless, tf_variable
from tf_syncnorm.backends.local_groups import WorkerGroup
from tf_syncnorm.core import passes
from tf_syncnorm.core.passes import ReplicaSet, Result
from tf_syncnorm.core.seam import Moving, Norm
from tf_syncnorm.core.statistics import Moments, shaped

# `rule(moments, *settings, *old values)` returns the new values of the weights.
UpdateRule = Callable[..., list[tf.Tensor]]


class Tracker(NamedTuple):
    """One layer's moving statistics, and the rule by which they move.

    Attributes:
        weights: The statistics, all of one shape.
        follow: Computes their new values.
        settings: The scalars that `follow` takes, such as the rate. They are arguments, and not
            bound into it, so that one call of it can serve the channels of many layers.
    """

    weights: Sequence[Any]
    follow: UpdateRule
    settings: Sequence[tf.Tensor]

    def read(self) -> tuple[tf.Tensor, ...]:
        return *self.settings, *map(tf.convert_to_tensor, self.weights)

    def write(self, values: Sequence[tf.Tensor]) -> list[Any]:
        return [weight.assign(value) for weight, value in zip(self.weights, values, strict=True)]

    def moving(self, writes: list[Any]) -> Moving:
        """The update in the form that the pass takes. Its assignments are appended to `writes`.

        The kernels get the variables themselves only if they may write to them directly: the rule
        must be the one that they implement, and Keras must not be collecting the new values in a
        `StatelessScope`.
        """

        def update(moments: Moments) -> None:
            writes.extend(self.write(self.follow(moments, *self.read())))

        variables = list(map(tf_variable, self.weights))
        usual = self.follow is follow_mean_and_variance and not stateless()
        if usual and all(map(_is_plainly_assigned, variables)):
            return Moving(update, variables, *self.settings)
        return Moving(update)

    @property
    def width(self) -> int:
        return math.prod(self.weights[0].shape)


def _is_plainly_assigned(variable: tf.Variable) -> bool:
    """Whether `assign` would do no more than write float32 to this replica's copy.

    On a distributed variable, `assign` may first aggregate the replicas' values, or write to every
    copy if it is called outside a replica. A kernel that writes to one handle would skip that.
    """
    if variable.dtype != tf.float32:
        return False
    if (owner := owner_of(variable)) is None:
        return True
    replica = tf.distribute.get_replica_context()
    return getattr(replica, "strategy", None) is owner and (
        variable.aggregation == tf.VariableAggregation.NONE
        or variable.synchronization == tf.VariableSynchronization.ON_READ
    )


def mean_and_variance(layer: Any) -> Tracker:
    """The tracker of a layer that does not use `renorm`."""
    weights = layer.moving_mean, layer.moving_variance
    return Tracker(weights, follow_mean_and_variance, [rate(layer, layer.momentum)])


def track(norms: Sequence[Norm], trackers: Sequence[Tracker], replicas: ReplicaSet) -> list[Result]:
    """Runs the pass, and lets each tracker follow the statistics of its `Norm`."""
    # The moving statistics cover all groups, but this pass hears only from its own. So the update
    # waits for an average of the groups' moments, which `backends.local_groups` sends later.
    if isinstance(replicas, WorkerGroup):
        results = passes.run(norms, replicas)
        for found, tracker in zip(results, trackers, strict=True):
            replicas.when_averaged(found.moments, _update_all, tracker)
        return results
    writes: list[Any] = []
    pairs = zip(norms, trackers, strict=True)
    norms = [norm._replace(moving=tracker.moving(writes)) for norm, tracker in pairs]
    results = passes.run(norms, replicas)
    if tf.compat.v1.executing_eagerly_outside_functions():
        return results
    # Eager code and `tf.function` run every assignment. A TensorFlow 1 session runs only the ops
    # that its results need, so there the outputs must depend on the updates.
    with tf.control_dependencies(writes):
        return [found._replace(ys=[*map(tf.identity, found.ys)]) for found in results]


def _update_all(trackers: list[Tracker], moments: tf.Tensor) -> None:
    """Makes the updates that were put off. `moments` has a column for each channel of each tracker.

    A network has dozens of layers, and each update takes several small ops. So we join the channels
    of consecutive layers into one vector, and apply the rule once to each such run of layers.
    """
    runs: list[list[Tracker]] = []
    for tracker in trackers:
        if not runs or not _can_join(tracker, runs[-1]):
            runs.append([])
        runs[-1].append(tracker)
    stacks = tf.split(moments, [sum(own.width for own in run) for run in runs], 1)
    for run, stack in zip(runs, stacks, strict=True):
        _update_together(run, stack)


def _can_join(tracker: Tracker, run: list[Tracker]) -> bool:
    """Whether `tracker` has the rule and the dtypes of `run`, and weights that are not in it yet.

    A layer that is called twice in a step has two trackers. Its second update must start from the
    result of its first, so the two cannot be computed side by side.
    """

    def kind(own: Tracker) -> Any:
        return own.follow, [t.dtype for t in (*own.settings, *own.weights)]

    taken = {id(weight) for own in run for weight in own.weights}
    return kind(tracker) == kind(run[0]) and taken.isdisjoint(map(id, tracker.weights))


def _update_together(run: list[Tracker], moments: tf.Tensor) -> None:
    """Joins the weights of `run`, repeats each setting for its channels, and applies the rule."""
    widths, count = [own.width for own in run], len(run[0].settings)
    owners = np.repeat(np.arange(len(run)), widths)
    columns = list(zip(*(own.read() for own in run), strict=True))
    state = (
        *(tf.gather([shaped(t, []) for t in setting], owners) for setting in columns[:count]),
        *(tf.concat([tf.reshape(t, [-1]) for t in weight], 0) for weight in columns[count:]),
    )
    moved = run[0].follow(Moments.unstack(moments), *state)
    for own, *values in zip(run, *(tf.split(value, widths) for value in moved), strict=True):
        own.write([shaped(value, own.weights[0].shape) for value in values])


def follow_mean_and_variance(
    moments: Moments, rate: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
) -> list[tf.Tensor]:
    """The usual `UpdateRule`: an exponential moving average of the mean and of the variance."""
    new = (
        blend(mean, moments.mean + moments.residual, rate),
        blend(variance, moments.variance, rate),
    )
    return usable(moments, (mean, variance), new)


def rate(layer: Any, momentum: Any) -> tf.Tensor:
    """The batch's share in the new value. `momentum` may be a variable."""
    dtype = tf.float64 if layer.compute_dtype == "float64" else tf.float32
    return tf.cast(tf.convert_to_tensor(1 - momentum, dtype_hint=dtype), dtype)


def blend(old: tf.Tensor, value: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    """The new value of a moving statistic, in the shape and dtype of the batch's `value`."""
    rate = tf.cast(rate, value.dtype)
    old = tf.reshape(tf.cast(old, value.dtype), value.shape)
    return old * (1 - rate) + value * rate


def usable(moments: Moments, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The `new` values, in the shapes and dtypes of the `old`, for the channels that may move.

    A channel whose batch is empty or not finite keeps its old values. One NaN in a moving average
    would stay there for ever, and with loss scaling, a step that overflows is routine.
    """
    pairs = list(zip(old, new, strict=True))
    new = [tf.reshape(tf.cast(after, before.dtype), before.shape) for before, after in pairs]
    # Each new value is checked too, since a float16 weight can overflow.
    good = tf.reshape(tf.math.is_finite(moments.variance) & (moments.count > 0), old[0].shape)
    good &= tf.reduce_all(tf.math.is_finite(tf.stack(new)), 0)
    return [tf.where(good, after, before) for before, after in zip(old, new, strict=True)]
