"""Tests of the pass, and of the kernels that compute it."""
