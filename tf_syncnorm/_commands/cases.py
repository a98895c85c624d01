"""The cases that every backend must pass, in the tests and in `check`, and what each must give."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm._commands import oracle

MOMENTUM = 0.25
MOVING = "moving_mean", "moving_variance"
# These are relative to the largest expected value. With half precision only the maps are rounded,
# once. Statistics and the weights' gradients are held to the tolerance of float32.
TOLERANCE = {"float64": 1e-9, "float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}


def cases(replicas: int) -> list["Case"]:
    """Each replica gets different data, with a mean and a variance of its own."""
    rng, ranks = np.random.default_rng(replicas), range(replicas)

    def data(shape: Callable[[int], Any] = lambda _: (2, 3, 4), offset: float = 0) -> list[Any]:
        return [rng.normal(offset + rank, 1 + rank % 3, shape(rank)) for rank in ranks]

    def masks() -> list[Any]:
        keep = [rng.random((2, 3)) < 0.7 for _ in ranks]
        keep[0][0, 0] = False  # By chance, the random masks might hide no element at all.
        return keep

    def spoilt(value: float) -> list[Any]:
        xs = data()
        xs[0][1, 2, 3] = value
        return xs

    def padded(dtype: str) -> Case:
        keep = masks()
        xs = [np.where(m[..., None], x, np.nan) for m, x in zip(keep, data(), strict=True)]
        return Case(f"nan_under_mask_{dtype}", xs, keep, dtype)

    def uneven(rank: int) -> tuple[int, ...]:
        return 3 - rank % 3, 3, 4

    def last_empty(rank: int) -> tuple[int, ...]:
        return 0 if rank == replicas - 1 else 2, 3, 4

    found = [
        Case("even", data()),
        Case("uneven_batches", data(uneven)),
        Case("uneven_images", data(lambda rank: (1, 2 + rank % 2, 2 + 3 * (rank % 2), 4))),
        Case("last_replica_empty", data(last_empty)),
        Case("all_empty", data(lambda _: (0, 3, 4))),
        Case("far_from_zero", data(offset=1e4)),
        Case("constant", [np.full((2, 3, 4), 1234.5) for _ in ranks]),
        Case("nan", spoilt(np.nan)),
        Case("inf", spoilt(np.inf)),
        Case("mask", data(), masks()),
        Case("mask_all_true", data(), [np.ones((2, 3), bool) for _ in ranks]),
        Case("mask_hides_a_replica", data(), [np.full((2, 3), rank > 0) for rank in ranks]),
        Case("mask_broadcast", data(), [np.arange(3) != rank % 3 for rank in ranks]),
        Case("mask_far_from_zero", data(offset=1e4), masks()),
        *map(padded, ("float32", "float16", "bfloat16")),
        Case("rank_2", data(lambda _: (3, 4))),
        Case("rank_5", data(lambda _: (1, 2, 3, 2, 4))),
        Case("channels_first", data(lambda _: (2, 3, 5, 7)), options={"axis": 1}),
        # These values are so large that their squares overflow float16. They grow with the rank, so
        # the factor shrinks in a large job, where the values themselves would overflow.
        Case("float16", [x * min(300, 2400 / replicas) for x in data()], dtype="float16"),
        Case("bfloat16", data(offset=100), dtype="bfloat16"),
        Case("float64", data(offset=1e5), dtype="float64"),
        Case("list", data(last_empty, offset=1e4), form="list"),
        Case("parallel", spoilt(np.nan), form="parallel"),
        Case("parallel_lists_float16", data(), masks(), "float16", form="parallel lists"),
        Case("parallel_float64", data(uneven), dtype="float64", form="parallel"),
    ]
    for size in (k for k in (1, 2, 4) if k < replicas and replicas % k == 0):
        options = {"replicas_per_group": size}
        found += [
            Case(f"groups_of_{size}", data(uneven, offset=1e4), options=options),
            Case(f"groups_of_{size}_nan", spoilt(np.nan), options=options),
            Case(f"groups_of_{size}_empty", data(last_empty), options=options),
            Case(f"groups_of_{size}_float64", data(), dtype="float64", options=options),
            Case(f"groups_of_{size}_pyramid", data(uneven), options=options, form="parallel lists"),
        ]
    return [
        *found,
        Case("images", data(lambda _: (2, 16, 16, 32))),
        Case("group_norm", data(lambda _: (2, 3, 5, 6)), options={"groups": 2}),
    ]


@dataclass
class Case:
    """Each replica's x and mask, and the layer's options. With `groups` it is a group norm."""

    name: str
    xs: list[Any]
    masks: Any = None
    dtype: str = "float32"
    options: dict[str, Any] = field(default_factory=dict)
    form: str = ""  # How `_Cut` passes x, if not whole: "list", "parallel" or "parallel lists".

    def __post_init__(self) -> None:
        rng = np.random.default_rng(1)
        self.xs = [rounded(x, self.dtype) for x in self.xs]
        self.masks = self.masks or [None] * len(self.xs)
        self.axis = self.options.get("axis", -1)
        # A loss ignores padding that holds NaN, so no gradient arrives there.
        self.dys = [rounded(rng.normal(size=x.shape) * ~np.isnan(x), self.dtype) for x in self.xs]
        shape = 2 if "groups" in self.options else 4, self.xs[0].shape[self.axis]
        self.weights = list(rng.uniform(0.5, 1.5, shape).astype("f4"))

    def layer(self, kind: Any = None, **options: Any) -> Any:
        """Built, with the case's weights. `kind` replaces the class of a batch norm."""
        options = {"dtype": policy(self.dtype)} | self.options | options
        if "groups" in options:
            kind = sn.GroupNormalization
        else:
            kind, options["momentum"] = kind or sn.SyncBatchNormalization, MOMENTUM

        def norm(channels: slice) -> Any:
            layer, shape = kind(**options), list[int | None]([None] * self.xs[0].ndim)
            shape[self.axis] = len(self.weights[0][channels])
            layer.build(tuple(shape))
            layer.set_weights([weight[channels] for weight in self.weights])
            return layer

        runs = [slice(1), slice(1, None)] if "parallel" in self.form else [slice(None)]
        norms = list(map(norm, runs))
        return _Cut(self.form, norms, runs) if self.form else norms[0]

    def inputs(self, rank: int) -> tuple[tf.Tensor, ...]:
        """x, dy, and the mask if there is one."""
        arrays = self.xs[rank], self.dys[rank], self.masks[rank]
        return tuple(tf.constant(array) for array in arrays if array is not None)

    @np.errstate(invalid="ignore")
    def expected(self) -> list[oracle.Arrays]:
        """Each replica's y and dx, its share of dgamma and dbeta, and the moving statistics."""
        gamma, beta, *moving = (weight.astype("f8") for weight in self.weights)
        if groups := self.options.get("groups"):
            shards = zip(self.xs, self.dys, self.masks, strict=True)
            return [oracle.group_norm(*shard, gamma, beta, groups, self.axis) for shard in shards]

        size = self.options.get("replicas_per_group") or len(self.xs)
        results, statistics = [], []
        for first in range(0, len(self.xs), size):
            xs, dys, masks = (a[first : first + size] for a in (self.xs, self.dys, self.masks))
            own, pooled = oracle.batch_norm(xs, dys, masks, gamma, beta, self.axis)
            results += own
            statistics.append(pooled)
        counts, means, variances = np.moveaxis(np.array(statistics), 1, 0)
        moves = counts.any(0) & np.isfinite(variances).all(0)
        shares = counts / np.maximum(counts.sum(0), 1)
        moved = {
            name: np.where(moves, MOMENTUM * old + (1 - MOMENTUM) * (shares * new).sum(0), old)
            for name, old, new in zip(MOVING, moving, (means, variances), strict=True)
        }
        return [result | moved for result in results]

    def check(self, rank: int, result: dict[str, Any]) -> None:
        assert_close(result, self.expected()[rank], self.dtype, f"{self.name}, replica {rank}:")


class _Cut:
    """Stands in for one layer, so that the same oracle checks the list form and `Parallel`.

    For `Parallel`, the channels are divided between two layers. For the list form, the first
    layer's input is cut along axis 1 into three maps, one of them empty. The outputs are joined
    again, and must equal those of one layer on the whole input.
    """

    axis = -1

    def __init__(self, form: str, norms: list[Any], runs: list[slice]) -> None:
        self.form, self.norms, self.runs = form, norms, runs
        self.trainable_weights = [n.gamma for n in norms], [n.beta for n in norms]

    def __call__(self, x: tf.Tensor, training: bool, mask: Any = None) -> tf.Tensor:
        def cut(tensor: Any) -> Any:
            listed = "list" in self.form and tensor is not None
            return [tensor[:, :1], tensor[:, :0], tensor[:, 1:]] if listed else tensor

        first, *rest = (x[..., run] for run in self.runs)
        if rest:
            parallel = sn.Parallel(self.norms)
            ys = parallel([cut(first), *rest], training=training, mask=[cut(mask), mask])
        else:
            ys = [self.norms[0](cut(first), training=training, mask=cut(mask))]
        return tf.concat([tf.concat(y, 1) for y in ys], -1)


def moving_statistics(layer: Any, read: Callable[[Any], Any]) -> dict[str, tf.Tensor]:
    """The moving statistics of a layer from `Case.layer`, by name. Group norm has none.

    `read` gives a variable's value, with the channels last.
    """
    norms = getattr(layer, "norms", [layer])
    names = (name for name in MOVING if hasattr(norms[0], name))
    return {name: tf.concat([read(getattr(norm, name)) for norm in norms], -1) for name in names}


def assert_close(
    result: dict[str, Any], expected: oracle.Arrays, dtype: str = "float32", label: str = ""
) -> None:
    """Raises an AssertionError that says what is wrong with each entry of `expected`."""
    faults = []
    for name, wanted in expected.items():
        own = dtype if name in ("y", "dx", "dshortcut") or dtype == "float64" else "float32"
        got, finite = np.asarray(result[name]), np.isfinite(wanted)
        if (got.dtype.name, got.shape) != (own, wanted.shape):
            faults.append(f"{name} is {got.dtype.name} {got.shape}, not {own} {wanted.shape}")
        elif (np.isfinite(got := got.astype("f8")) != finite).any():
            faults.append(f"{name} has NaN or Inf in the wrong places")
        else:
            error = np.abs(got[finite] - wanted[finite]).max(initial=0)
            allowed = TOLERANCE[own] * np.abs(wanted[finite]).max(initial=1)
            if error > allowed:
                faults.append(f"{name} is off by {error:.1e} (limit {allowed:.1e})")
    if faults:
        raise AssertionError(f"{label} {', '.join(faults)}")


def policy(dtype: str) -> str:
    return f"mixed_{dtype}" if dtype.endswith("16") else dtype


def rounded(array: Any, dtype: str) -> np.ndarray:
    return np.asarray(array).astype(tf.as_dtype(dtype).as_numpy_dtype)
