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

_fits: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def propose_seed(model: Any) -> int:
    """The chief's counts. A run that the user has seeded stays repeatable.

    Each `fit` of a model gets another seed, or a loop of one-epoch fits would repeat one order.
    """
    seed, earlier = private_datasets.global_seed(), _fits.get(model, 0)
    _fits[model] = earlier + 1
    return random.getrandbits(31) if seed is None else seed + earlier


@contextlib.contextmanager
def in_one_order(model: Any, options: dict[str, Any], seed: int) -> Iterator[None]:
    """Changes the `options` of `fit`. Leave it when Keras has made its pipeline, before a step."""
    # Some of the data is read ahead and thrown away, here and by Keras 3. How much is a matter of
    # timing, so a generator would leave each worker at another place in the random numbers.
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
            # With `steps_per_epoch`, Keras 3 would read ahead into the next epoch while the hooks
            # shuffle, each worker by another amount.
            count = options.pop("steps_per_epoch", None) if KERAS_3 else None
            x.arrange(bool(options.get("shuffle", True)), count)
            options["shuffle"] = False
        # Keras 2 shuffles arrays with TensorFlow's global seed, or else by chance.
        with private_datasets.seeded(seed) if arrays.is_arrays(x) else contextlib.nullcontext():
            yield


def _refuse_short_epochs(data: Any, name: str, steps: str) -> None:
    """A strategy makes a step of each worker's part of a batch, and Keras counts the batches."""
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
        """Passes an epoch, so that hooks which shuffle in another way show before the first."""
        self.on_epoch_begin()
        self.on_epoch_end()

    def arrange(self, shuffles: bool, steps: int | None) -> None:
        """With `steps`, an epoch has that many batches, and the next goes on from there."""
        self.shuffles, self.steps = shuffles, steps
        self._draw()
        self.waiting = []  # Keras 3 draws again as the first epoch begins.

    def on_epoch_begin(self) -> None:
        self._run_hook("on_epoch_begin")
        self._draw()

    def on_epoch_end(self) -> None:
        self._run_hook("on_epoch_end")
        if not KERAS_3:  # It has no other hook.
            self._draw()

    def _draw(self) -> None:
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
