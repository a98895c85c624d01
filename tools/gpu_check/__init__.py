"""Tests and times the kernels and the exchange on this machine's GPUs, without TensorFlow.

It needs NumPy, a C++17 compiler and NVRTC. PyTorch, `compute-sanitizer` and `nvdisasm` each serve
one part, which says so if they are missing.
"""

import sys
import types
from pathlib import Path

# The package's own `__init__` imports TensorFlow, which its oracle and its NVRTC do not need.
if __name__ in getattr(sys, "orig_argv", ()) and "tf_syncnorm" not in sys.modules:
    sys.modules["tf_syncnorm"] = types.ModuleType("tf_syncnorm")
    sys.modules["tf_syncnorm"].__path__ = [str(Path(__file__).parents[2] / "tf_syncnorm")]
