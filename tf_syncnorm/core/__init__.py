"""The training pass and its kernels. Nothing here knows of Keras, or of how replicas communicate.

Start with `passes.py`, which runs the four steps that `seam.py` declares. `ordinary.py` implements
them in TensorFlow's own ops, `native/` in C++ and CUDA, and `choice.py` picks one of the two.

  shard     one replica's part of the batch
  map       an input tensor, a feature map; a layer that is given a list has several
  message   the short vector that a replica contributes to an all-reduce (`messages.py`)
  total     the result of that all-reduce
  header    values at the start of a message that say which layer sent it (`headers.py`)
"""
