"""Tests of the tools that take a whole model."""
