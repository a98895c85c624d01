"""Reads a report of `check`, and works out in NumPy the figures that it should hold."""

import numpy as np


def states(report):
    return {row.name: (row.state, row.replicas) for row in report.layers}


def saying(words, texts):
    (text,) = [text for text in texts if words in text]
    return text


def normalized(x, like):
    like = np.reshape(like, (-1, x.shape[-1])).astype("f8")
    return (x - like.mean(0)) / np.sqrt(like.var(0) + 1e-3)


def spread_of(batches):
    """The change in the normalised values, if each shard of each batch stood alone."""
    changes = [
        normalized(shard, shard) - normalized(shard, np.concatenate(shards))
        for shards in batches
        for shard in shards
        if len(shard)
    ]
    return np.sqrt(np.mean(np.concatenate(changes) ** 2))


def lag_of(x, mean=0.0, variance=1.0):
    return np.sqrt(np.mean((normalized(x, x) - (x - mean) / np.sqrt(variance + 1e-3)) ** 2))
