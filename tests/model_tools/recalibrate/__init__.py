"""Tests of `recalibrate` and its callback."""
