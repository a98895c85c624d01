"""Tests of the direct exchange."""
