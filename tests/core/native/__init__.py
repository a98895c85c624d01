"""Tests of the C++ and CUDA kernels, and of their build."""
