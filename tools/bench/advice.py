"""What `check` advises on 4 replicas, beside what following its advice does to the test error."""

import sys

import tensorflow as tf

import tf_syncnorm as sn
from examples import digits
from tools.bench import timing
from tools.bench.accuracy import NORMS, errors

REPLICAS, STEPS = 4, 500


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    reduction = tf.distribute.ReductionToOneDevice()
    strategy, rows = tf.distribute.MirroredStrategy(timing.devices(REPLICAS), reduction), []
    images = tf.data.Dataset.from_tensor_slices(digits.load()[0][0])
    for per_replica in (1, 2, 4, 8, 32):
        size = REPLICAS * per_replica
        plain, trained = errors(NORMS["plain"], strategy, size, STEPS)
        ours, _ = errors(NORMS["ours"], strategy, size, STEPS)
        with strategy.scope():
            fresh = digits.network(NORMS["plain"])
        row: timing.Row = {"per_replica": per_replica, "plain": plain, "ours": ours}
        for name, model in {"fresh": fresh, "trained": trained}.items():
            report = sn.check(model, images.batch(size, drop_remainder=True))
            row[name] = {
                "spread": max(layer.spread or 0 for layer in report.layers),
                "needed": any("Sync is needed" in text for text in report.advice),
            }
        rows.append(row)
        print(row, file=sys.stderr)
    timing.emit(rows)


if __name__ == "__main__":
    main()
