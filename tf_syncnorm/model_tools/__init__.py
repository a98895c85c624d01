"""Tools for whole models, and what only they use."""
