"""Runs the oracle cases and the layer benchmark on this machine's GPUs, or on a TPU.

python -m tools.check_hardware [--tpu NAME] [--full]
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tests.cases import cases, run_on_strategy, step, step_with_unknown_sizes
from tools.bench import accelerator, layer, report, timing


def connect(tpu: str | None) -> tf.distribute.Strategy:
    if tpu is None:
        count = max(len(tf.config.list_physical_devices("GPU")), 2)
        return tf.distribute.MirroredStrategy(timing.devices(count))
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def modes(strategy: tf.distribute.Strategy) -> dict[str, dict[str, Any]]:
    """The ways to run a step on `strategy`, as arguments of `run_on_strategy`."""
    found: dict[str, dict[str, Any]] = {"tf.function": {"wrap": tf.function}}
    if not isinstance(strategy, tf.distribute.TPUStrategy):
        found["unknown sizes"] = {"wrap": tf.function, "step": step_with_unknown_sizes}
        found["eager"] = {}
        if "GPU" in strategy.extended.worker_devices[0]:
            compiled = tf.function(step, jit_compile=True)
            found["jit_compile"] = {"wrap": tf.function, "step": compiled}
    return found


def check(strategy: tf.distribute.Strategy, wanted: Callable[[str], bool]) -> list[str]:
    """Prints a line for each mode, and returns the failures."""
    chosen = [case for case in cases(strategy.num_replicas_in_sync) if wanted(case.name)]
    if not chosen:
        sys.exit(f"--only matches no case. There are: {[case.name for case in cases(2)]}")
    failures: list[str] = []
    for mode, options in modes(strategy).items():
        before = len(failures)
        for case in chosen:
            try:
                for rank, result in run_on_strategy(strategy, case, **options).items():
                    case.check(rank, result)
            except Exception as error:
                failures.append(
                    f"FAILED {case.name} ({mode}): {' '.join(str(error).split())[:200]}"
                )
        print(f"{mode}: {len(chosen) - len(failures) + before} of {len(chosen)} cases pass")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tpu", help="the TPU's name; 'local' on a TPU VM")
    parser.add_argument("--only", default="", help="run the cases with this in their name")
    parser.add_argument("--no-benchmark", action="store_true")
    parser.add_argument("--full", action="store_true", help="add cuDNN, PyTorch and ResNet-50")
    parser.add_argument("--side", type=int, default=512, help="of ResNet-50's images, with --full")
    flags = parser.parse_args()
    strategy = connect(flags.tpu)
    devices = strategy.extended.worker_devices
    print(f"TensorFlow {tf.__version__}, {len(devices)} replicas, the first on {devices[0]}")

    # A TPU has no float64.
    failures = check(strategy, lambda n: flags.only in n and not (flags.tpu and "float64" in n))
    print(*failures, sep="\n", flush=True)
    if flags.full and not flags.no_benchmark:
        for title, table in accelerator.tables(strategy, flags.side):
            print(f"\n{title}\n\n{table}", flush=True)
    elif not flags.no_benchmark:
        rows = [layer.compare(strategy, shape, -1, "float32") for shape in timing.SHAPES]
        print(report.layer_table(rows))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
