"""Tests under Horovod."""
