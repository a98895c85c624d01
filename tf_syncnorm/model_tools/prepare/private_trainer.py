"""Mends Keras 3's trainer and optimizers for several replicas.

We replace private methods of keras/src/backend/tensorflow/trainer.py on the one model, and not on a
subclass, whose name would go into every saved file. Keras saves no functions, so files stay as they
were.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import keras, names, optimizers
from tf_syncnorm._compat.weights import tf_variable
from tf_syncnorm.model_tools.shared.private_calls import has_call

Step = Callable[[Any], Any]

_replica = threading.local()


@names.in_keras_3("backend.tensorflow.trainer", "_maybe_symbolic_build", "_make_function")
@names.in_keras_3("optimizers.loss_scale_optimizer", "check_finite")
@names.in_keras_3("backend.common.variables", "_value")
@names.in_tensorflow("distribute.merge_call_interim", "_use_merge_call")
def mend(model: Any, workers: bool) -> None:
    """Patches `model`. It may be compiled later, so some of this waits for each `fit`."""
    strategy = model.distribute_strategy
    build, make_function = model._maybe_symbolic_build, model._make_function

    def build_on_one_share(iterator: Any = None, data_batch: Any = None) -> None:
        # To build the model, Keras averages the replicas' shares of the first batch, which fails
        # between workers. One share serves as well.
        if has_call(model):
            build(data_batch=data_batch if iterator is None else _first_batch(strategy, iterator))
        with strategy.scope():
            for variable in _misadded(model):
                _add_on_read(variable)
        for metric in model._compile_loss.metrics if model._compile_loss else ():
            vars(metric)["update_state"] = functools.partial(_weigh_by_share, metric)
        _mend_optimizers(model)

    def make_mended_function(step: Step) -> Step:
        function = make_function(_mended_step(step, workers))
        if workers and model.steps_per_execution > 1:
            return functools.partial(_in_python, function, model.steps_per_execution)
        return function

    vars(model).update(
        _maybe_symbolic_build=build_on_one_share,
        _make_function=make_mended_function,
        train_function=None,
        test_function=None,
    )
    _mend_optimizers(model)


@names.in_keras_3("trainers.data_adapters.py_dataset_adapter", "py_dataset")
def _first_batch(strategy: tf.distribute.Strategy, iterator: Any) -> Any:
    adapter = iterator.data_adapter
    if hasattr(adapter, "py_dataset"):
        # To start a `PyDataset`'s iterator would start its threads. They read ahead, and would hand
        # those batches to the first epoch as well. So we read one batch directly.
        return adapter._standardize_batch(adapter.py_dataset[0])
    for *_, batches in iterator:
        return strategy.experimental_local_results(next(batches))[0]
    return None


def _mended_step(step: Step, workers: bool) -> Step:
    def mended(data: Any) -> Any:
        _replica.data = data
        try:
            with tf.variable_creator_scope(_creating_on_read):
                logs = step(data)
        finally:
            del _replica.data
        # Between workers, Keras reduces each log along an axis that a scalar lacks (keras#20585).
        return tf.nest.map_structure(lambda log: tf.expand_dims(log, 0), logs) if workers else logs

    return mended


def _in_python(function: Step, steps: int, batches: Any) -> Any:
    """Runs up to `steps` batches from a Python iterator.

    For `steps_per_execution`, Keras otherwise builds a `tf.while_loop`, in which the workers'
    collectives fail.
    """
    if not (taken := list(itertools.islice(batches, steps))):
        raise StopIteration
    return function(iter(taken))


def _weigh_by_share(metric: Any, value: Any, sample_weight: Any = None) -> Any:
    """Keras would count an empty replica's zero in the loss that it reports for each output."""
    if sample_weight is None and hasattr(_replica, "data"):
        first = next(x for x in tf.nest.flatten(_replica.data) if x is not None)
        sample_weight = tf.shape(first)[0]
    return type(metric).update_state(metric, value, sample_weight)


def miscounts(model: Any) -> bool:
    """Before 3.10, Keras adds the replicas' running totals at each step, which spoils metrics."""
    return bool(_misadded(model))


def _misadded(model: Any) -> list[Any]:
    metrics = (metric for layer in model._flatten_layers() for metric in layer.metrics)
    variables = {id(v): v for metric in metrics for v in metric.variables}
    return [
        variable
        for variable in variables.values()
        if tf_variable(variable).aggregation == tf.VariableAggregation.SUM
        and tf_variable(variable).synchronization != tf.VariableSynchronization.ON_READ
    ]


def _add_on_read(variable: Any) -> None:
    """Makes each replica keep its own running total, and adds them only when the metric is read."""
    variable._value = tf.Variable(
        tf.zeros(variable.shape, variable.dtype),
        trainable=False,
        name=variable.name,
        aggregation=tf.VariableAggregation.SUM,
        synchronization=tf.VariableSynchronization.ON_READ,
    )


def _creating_on_read(create: Any, **options: Any) -> Any:
    """For the metrics that only the first step builds."""
    if options.get("aggregation") == tf.VariableAggregation.SUM and not options.get("trainable"):
        options["synchronization"] = tf.VariableSynchronization.ON_READ
    return create(**options)


def clips(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def _mend_optimizers(model: Any) -> None:
    for optimizer in optimizers.of(model):
        own = vars(optimizer)
        if (optimizer.gradient_accumulation_steps or clips(optimizer)) and "apply" not in own:
            own["apply"] = functools.partial(_apply_once, optimizer.apply)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) and "check_finite" not in own:
            own["check_finite"] = functools.partial(_finite_everywhere, optimizer.check_finite)


def _apply_once(apply: Any, grads: Any, trainable_variables: Any = None) -> None:
    """Runs Keras's own `apply` for all replicas at once, on the sum of their gradients.

    An optimizer that accumulates updates inside a `tf.cond`, where replicas cannot meet. One that
    clips would clip each replica's part of the gradient.
    """
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        apply(grads, trainable_variables)
        return
    given = {i: tf.convert_to_tensor(grad) for i, grad in enumerate(grads) if grad is not None}

    def for_all(strategy: tf.distribute.Strategy, sums: Any) -> None:
        first = strategy.experimental_local_results(sums)[0]
        # The optimizer would call `merge_call` itself, which fails inside this one. With this
        # answer it updates the variables directly
        # (tensorflow/python/distribute/merge_call_interim.py).
        strategy.extended._use_merge_call = lambda: False
        try:
            apply([first.get(i) for i in range(len(grads))], trainable_variables)
        finally:
            del strategy.extended._use_merge_call

    context.merge_call(for_all, (context.all_reduce("SUM", given),))


def _finite_everywhere(check: Any, grads: Any) -> tf.Tensor:
    """Keras asks only each process's first replica whether to skip a step that overflowed."""
    overflowed = 1 - tf.cast(check(grads), tf.float32)
    return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", overflowed), 0)
