"""Inputs that are large enough to reach every corner of the kernels, on one device.

`cases.py` varies what replicas hold. These vary shapes, layouts, dtypes, masks and fusing.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.cases import MOMENTUM, assert_close, policy, rounded
from tests.support.helpers import Counting

DTYPES = ("float32", "float16", "bfloat16")


@dataclass
class Trial:
    """A batch norm on a list of maps, or with `groups` a group norm on one."""

    shapes: list
    axis: int = -1
    dtype: str = "float32"
    groups: int = 0
    masked: bool = False
    offset: float = 0
    activation: str | None = None
    shortcut: bool = False
    backend: str = "auto"
    seed: int = 0

    def __post_init__(self):
        self.channels = self.shapes[0][self.axis]

    def data(self):
        rng = np.random.default_rng(self.seed)

        def maps(mean=0.0, spread=1.0):
            return [rounded(rng.normal(mean, spread, shape), self.dtype) for shape in self.shapes]

        shapes = (np.delete(shape, self.axis) for shape in self.shapes)
        masks = [rng.random(shape) < 0.7 if self.masked else None for shape in shapes]
        weights = rng.uniform(0.5, 2.5, (2 if self.groups else 4, self.channels)).astype("f4")
        return maps(self.offset, 3), maps(), masks, maps(0, self.shortcut), weights

    def layer(self, weights):
        options = {"axis": self.axis, "dtype": policy(self.dtype), "activation": self.activation}
        if self.groups:
            layer = sn.GroupNormalization(self.groups, **options)
        else:
            Counting()
            layer = sn.SyncBatchNormalization(momentum=MOMENTUM, backend=self.backend, **options)
        layer.build(self.shapes[0])
        layer.set_weights(list(weights))
        return layer

    def expected(self, xs, dys, masks, shortcuts, weights):
        """Also takes dy to 0 where rounding could put a value on the other side of a kink."""
        gamma, beta, *moving = weights.astype("f8")

        def normalised(dys):
            if self.groups:
                arguments = xs[0], dys[0], masks[0], gamma, beta, self.groups, self.axis
                return [oracle.group_norm(*arguments)], None
            return oracle.batch_norm(xs, dys, masks, gamma, beta, self.axis)

        function, derivative = oracle.ACTIVATIONS[self.activation]
        zs = [r["y"] + s.astype("f8") for r, s in zip(normalised(dys)[0], shortcuts, strict=True)]
        for z, dy in zip(zs, dys, strict=True):
            dy[np.minimum(np.abs(z), np.abs(z - 6)) < 1e-3] = 0
        dzs = [dy.astype("f8") * derivative(z) for dy, z in zip(dys, zs, strict=True)]
        results, statistics = normalised(dzs)
        found = {"y": joined(map(function, zs)), "dx": joined(r["dx"] for r in results)}
        found |= {name: sum(r[name] for r in results) for name in ("dgamma", "dbeta")}
        found |= {"dshortcut": joined(dzs)} if self.shortcut else {}
        if statistics:
            count, *new = statistics
            for name, old, value in zip(
                ("moving_mean", "moving_variance"), moving, new, strict=True
            ):
                found[name] = np.where(count, MOMENTUM * old + (1 - MOMENTUM) * value, old)
        return found

    def run(self, xs, dys, masks, shortcuts, weights, wrap=lambda step: step):
        layer = self.layer(weights)

        def step(xs, dys, masks, shortcuts):
            own = (lambda maps: maps[0]) if len(xs) == 1 else list
            options = {"shortcut": own(shortcuts)} if self.shortcut else {}
            options |= {"mask": own(masks)} if self.masked else {}
            with tf.GradientTape() as tape:
                tape.watch([xs, shortcuts])
                ys = tf.nest.flatten(layer(own(xs), training=True, **options))
            return ys, *tape.gradient(ys, [xs, shortcuts, layer.gamma, layer.beta], dys)

        given = tf.nest.map_structure(
            lambda a: None if a is None else tf.constant(a), [xs, dys, masks, shortcuts]
        )
        ys, dxs, dshortcuts, dgamma, dbeta = wrap(step)(*given)
        found = {"y": joined(ys), "dx": joined(dxs), "dgamma": dgamma, "dbeta": dbeta}
        found |= {"dshortcut": joined(dshortcuts)} if self.shortcut else {}
        moving = zip(("moving_mean", "moving_variance"), layer.get_weights()[2:], strict=False)
        return found | dict(moving)

    def check(self, wrap=lambda step: step):
        data = self.data()
        expected = self.expected(*data)
        assert_close(self.run(*data, wrap), expected, self.dtype, f"{self}:")


def joined(arrays):
    return np.concatenate([np.asarray(array).ravel() for array in arrays])


def random_trial(seed, elements=60_000):
    rng = np.random.default_rng(seed)

    def choose(*values):
        return values[rng.integers(len(values))]

    rank, grouped = choose(2, 3, 4, 4, 5), choose(False, False, True)
    axis, channels = (
        choose(*range(grouped, rank), -1, -1),
        choose(1, 3, 8, 20, 24, 64, 72, 130, 520),
    )

    def shape():
        others = [choose(0, *[1, 2, 3] * 4), *(choose(1, 2, 7, 8, 16, 45) for _ in range(rank - 2))]
        if rank == 2:
            others[0] *= choose(1, 50, 700)
        fits = np.prod(others) * channels <= elements
        return tuple(map(int, np.insert(others, axis % rank, channels))) if fits else shape()

    dtype = choose(*DTYPES)
    return Trial(
        [shape() for _ in range(1 if grouped else choose(1, 1, 3))],
        axis,
        dtype,
        groups=choose(*(g for g in (1, 2, 4, channels) if channels % g == 0)) if grouped else 0,
        masked=choose(False, False, True),
        offset=choose(0, -30, 1e4 if dtype == "float32" else 100),
        activation=choose(None, None, None, "relu", "relu6", "leaky_relu", "swish"),
        shortcut=choose(False, False, True),
        backend=choose("auto", "counting"),
        seed=seed,
    )


def every_kernel():
    """Each dtype in each way that a GPU reads it, over several tiles and chunks."""
    layouts = [((2, 9, 11, 72), -1), ((3, 2, 40, 64), 1), ((2, 3, 23, 29), 1), ((2, 19, 35), -1)]
    for seed, (dtype, (shape, axis)) in enumerate(itertools.product(DTYPES, layouts)):
        yield Trial([shape], axis, dtype, masked=seed % 3 == 0, offset=50, seed=seed)
