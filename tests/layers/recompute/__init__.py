"""Tests of `Recompute`."""
