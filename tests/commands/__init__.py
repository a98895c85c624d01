"""Tests of the commands of `python -m tf_syncnorm`."""
