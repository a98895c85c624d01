"""Runs what TensorFlow would compile for a TPU, or for several GPUs, on this machine's CPU.

TensorFlow traces the step under the real strategy and exports it as StableHLO. jaxlib then
executes that as N replicas, with real all-reduces. No accelerator's own compiler takes part.
It needs plain TensorFlow 2.20 or 2.22, and jax. See docs/tpu.md.
"""

from tools.tpu_simulator.gpu import SimulatedGPUs
from tools.tpu_simulator.tpu import SimulatedTPU

__all__ = ["SimulatedGPUs", "SimulatedTPU"]
