"""Where a strategy's replicas lie, and what follows from that."""

import tensorflow as tf


def xla_obstacle(strategy: tf.distribute.Strategy) -> str | None:
    """Why XLA cannot all-reduce among the replicas of `strategy`, or None."""
    if _kinds(strategy) != {"GPU"}:
        return f"under {type(strategy).__name__}, XLA can all-reduce on GPUs only"
    if spans_processes(strategy):
        return "between workers, XLA's all-reduce has been seen to hang"
    parts = map(tf.config.get_logical_device_configuration, tf.config.get_visible_devices("GPU"))
    if any(len(own or ()) > 1 for own in parts):
        return "XLA cannot all-reduce between logical parts of a GPU"
    return None


def spans_processes(strategy: tf.distribute.Strategy) -> bool:
    return bool(len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync)


def shares_memory(strategy: tf.distribute.Strategy) -> bool:
    """Whether the replicas of one process are all logical CPUs."""
    return _kinds(strategy) == {"CPU"}


def _kinds(strategy: tf.distribute.Strategy) -> set[str]:
    return {tf.DeviceSpec.from_string(d).device_type for d in strategy.extended.worker_devices}
