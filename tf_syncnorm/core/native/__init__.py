"""The native ops: their sources, how they are built and loaded, and how the pass calls them.

An op must be compiled against the very TensorFlow that loads it. So the package ships sources, and
builds them at their first use.

  ops.py        the four steps, as calls of the native ops
  devices.py    decides whether a device can use them, by a trial against the ordinary ops
  crashes.py    remembers a trial that ended its process
  library.py    loads the libraries
  compiler.py   builds the C++ sources, and nvrtc.py the CUDA kernels
  cache.py      keeps what those have built
  src/          the sources: start with norm.h
"""
