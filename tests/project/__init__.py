"""Tests of what surrounds the package: its manual, examples, tools, installation and releases."""
