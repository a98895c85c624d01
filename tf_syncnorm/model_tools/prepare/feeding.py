"""Makes every worker's `fit` read its data in the same order, or refuses. See `shared.order`."""

import contextlib
import random
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm.model_tools.shared import arrays, batches, order, private_datasets

# How many times `fit` has been called on each model.
_fits: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def propose_seed(model: Any) -> int:
    """This worker's seed for the order of the data. All workers then use the chief's.

    It follows from TensorFlow's global seed if the user has set one, so that such a run stays
    repeatable. Each `fit` of a model gets another, or a loop of one-epoch fits would repeat one
    order.
    """
    seed, earlier = private_datasets.global_seed(), _fits.get(model, 0)
    _fits[model] = earlier + 1
    return random.getrandbits(31) if seed is None else seed + earlier


@contextlib.contextmanager
def in_one_order(model: Any, options: dict[str, Any], seed: int) -> Iterator[None]:
    """Changes `options`, the arguments of `fit`, so that all workers shuffle alike, or refuses.

    Keras must make its input pipeline inside this context. Leave it before the first step, so that
    training does not see the seeds that it has set.
    """
    # Both we and Keras 3 read some batches ahead and throw them away. How many is a matter of
    # timing. If the data draws on the global random generators, each worker would be left at
    # another place in their sequences. So we put their state back afterwards.
    with _keeping_random_state():
        for name, steps in ("x", "steps_per_epoch"), ("validation_data", "validation_steps"):
            data = options.get(name)
            if not options.get(steps):
                _refuse_short_epochs(data, name, steps)
            if isinstance(data, keras.utils.Sequence) and batches.length(data) >= 0:
                options[name] = data = _Seeded(data, seed)
                data.rehearse()
            order.require(model.distribute_strategy, data, name)
        if isinstance(x := options.get("x"), _Seeded):
            # With `steps_per_epoch`, Keras 3 keeps one iterator from epoch to epoch
            # (keras/src/trainers/epoch_iterator.py). It reads ahead while the epoch hooks shuffle,
            # on each worker by another amount. So `_Seeded` takes over both the shuffling and the
            # epoch's length.
            count = options.pop("steps_per_epoch", None) if KERAS_3 else None
            x.arrange(bool(options.get("shuffle", True)), count)
            options["shuffle"] = False
        # Keras 2 shuffles arrays with `tf.random.shuffle` and no seed of its own
        # (tf_keras/src/engine/data_adapter.py). So the workers agree only if their global seeds do.
        with private_datasets.seeded(seed) if arrays.is_arrays(x) else contextlib.nullcontext():
            yield


def _refuse_short_epochs(data: Any, name: str, steps: str) -> None:
    """Refuses an unsharded dataset of which Keras would read only a part in each epoch.

    With sharding off, a strategy splits each batch into one part for each worker, and every worker
    goes through all the parts, one in each step (tensorflow/python/distribute/input_lib.py,
    `_make_rebatch_fn`). But Keras ends the epoch after as many steps as the dataset has batches.
    """
    if not isinstance(data, tf.data.Dataset) or batches.length(data) < 0:
        return
    policy = data.options().experimental_distribute.auto_shard_policy
    if policy == tf.data.experimental.AutoShardPolicy.OFF:
        raise ValueError(
            f"`{name}` has `AutoShardPolicy.OFF`, so each of its batches lasts for as many steps "
            "as there are workers, and Keras would end the epoch when only a part has been read. "
            f"Let the strategy shard it, or repeat it and pass `{steps}`. Received: {steps}=None"
        )


class _Seeded(keras.utils.Sequence):
    """A `PyDataset` whose batches come in the same order on every worker.

    The user's class may shuffle its samples between epochs, as a rule with Python's or NumPy's
    global generator. So both have the workers' common seed while its hooks run.

    Attributes:
        order: The indices, in the user's dataset, of this epoch's batches.
        waiting: Indices that have been drawn, and are left over for the next epoch.
    """

    def __init__(self, data: Any, seed: int) -> None:
        names = ("workers", "use_multiprocessing", "max_queue_size") if KERAS_3 else ()
        super().__init__(**{name: getattr(data, name) for name in names})
        self.data, self.random = data, random.Random(seed)
        self.shuffles = False
        self.steps: int | None = None
        self.order = list(range(len(self)))
        self.waiting: list[int] = []

    def __len__(self) -> int:
        return self.steps or batches.length(self.data)

    def __getitem__(self, index: int) -> Any:
        return self.data[self.order[index]]

    def rehearse(self) -> None:
        """Runs the hooks of one epoch, ahead of the comparison of the workers' data.

        Hooks that shuffle with a generator of their own would make the workers differ only from the
        second epoch on. This way the comparison sees it, before training starts.
        """
        self.on_epoch_begin()
        self.on_epoch_end()

    def arrange(self, shuffles: bool, steps: int | None) -> None:
        """Takes over `shuffle` and `steps_per_epoch` from `fit`.

        With `steps`, an epoch has that many batches, and the next goes on where it stopped.
        """
        self.shuffles, self.steps = shuffles, steps
        self._draw()
        # Keras 3 calls `on_epoch_begin` before the first epoch too, and so draws again. That draw
        # must start from the beginning of the data.
        self.waiting = []

    def on_epoch_begin(self) -> None:
        self._run_hook("on_epoch_begin")
        self._draw()

    def on_epoch_end(self) -> None:
        self._run_hook("on_epoch_end")
        # Keras 2 never calls `on_epoch_begin`, so the next epoch's order is drawn here.
        if not KERAS_3:
            self._draw()

    def _draw(self) -> None:
        """Chooses the batches of the next epoch, passing through the data as often as it takes."""
        indices, size = range(batches.length(self.data)), len(self)
        while indices and len(self.waiting) < size:
            self.waiting += self.random.sample(indices, len(indices)) if self.shuffles else indices
        self.order, self.waiting = self.waiting[:size], self.waiting[size:]

    def _run_hook(self, name: str) -> None:
        with _keeping_random_state():
            random.seed(seed := self.random.getrandbits(32))
            np.random.seed(seed)
            getattr(self.data, name, lambda: None)()


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
