"""Turns the figures that data gave into advice."""

import math
from collections.abc import Iterator

from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers.shards import uses_batch
from tf_syncnorm.model_tools.check import cures
from tf_syncnorm.model_tools.check.agreement import moving_statistics
from tf_syncnorm.model_tools.check.survey import Figures
from tf_syncnorm.model_tools.shared.job import Job
from tf_syncnorm.model_tools.shared.tree import Found, named

# The largest spread or lag that needs no action, in standard deviations. Statistics that are taken
# from 24 independent values have this spread. docs/performance.md has the experiment behind it.
LIMIT = 0.25
# The fewest values for each channel that a whole batch should have.
FEWEST = 16
# A spread below this is rounding.
NO_SPREAD = 1e-5


def on_sync(
    job: Job, found: Found, figures: dict[Layer, Figures], synced: set[Layer]
) -> Iterator[str]:
    """Advice on which layers need sync, and which of the `synced` ones could do without."""
    spreads = {x: f.spread for x, f in figures.items() if uses_batch(x) and math.isfinite(f.spread)}
    if not spreads:
        return
    worst, needy = max(spreads.values()), {x for x in spreads if spreads[x] > LIMIT}
    if job.size == 1:
        yield (
            "One replica needs no sync. To learn whether several would, call `check` in their job."
        )
    elif worst < NO_SPREAD:
        yield (
            "All replicas saw the same statistics, so `data` cannot show whether sync is needed. "
            "Give each replica samples of its own, as in training: under Horovod, shard `data`."
        )
        return
    elif needy:
        cure = " It is on there." if needy <= synced else ""
        if local := [x for x in needy - synced if not cures.obstacle(job, found, x)]:
            cure = f" Call {cures.sync_call(found, local, job.backend)}."
        yield (
            f"Sync is needed in {named(found, needy)}: a replica's own statistics lie up to "
            f"{worst:.2f} standard deviations from the whole batch's, and the limit is {LIMIT}."
            + cure
        )
    else:
        yield (
            "No layer needs sync at this batch size: a replica's own statistics lie within "
            f"{worst:.2f} standard deviations of the whole batch's, and the limit is {LIMIT}."
        )
    if spare := [x for x in synced - needy if x in spreads and not cures.obstacle(job, found, x)]:
        yield (
            f"{len(spare)} of the {len(synced)} synchronised layers could do without sync. To save "
            f"their collectives, call {cures.unsync_call(found, spare)}. `check` will then report "
            "them as local."
        )
    if few := [layer for layer in spreads if figures[layer].values * job.size < FEWEST]:
        yield (
            f"Even the whole batch has fewer than {FEWEST} values for each channel in "
            f"{named(found, few)}. Use a larger batch, or group norm, which needs none."
        )


def on_moving_statistics(
    job: Job, found: Found, figures: dict[Layer, Figures], cure: str
) -> Iterator[str]:
    """Advice on whether the moving statistics fit the data. `cure` is the call of `recalibrate`."""
    lags = {x: own.lag for x, own in figures.items() if math.isfinite(own.spread + own.lag)}
    # The mean of n values is itself uncertain by 1 / sqrt(n) standard deviations. We allow twice
    # that on top of the limit, or a small sample of data would make good statistics look stale.
    late = [x for x in lags if lags[x] > LIMIT + 2 / math.sqrt(figures[x].seen)]
    if lags and not late:
        yield "The moving statistics fit the data."

    def lie(layers: list[Layer]) -> str:
        distance = f"{max(lags[layer] for layer in layers):.2f} standard deviations"
        return f"statistics of {named(found, layers)} lie up to {distance} from the data's"

    if training := list(filter(cures.can_recalibrate, late)):
        if all((moving_statistics(job, layer) == [[0], [1]]).all() for layer in training):
            yield (
                "The moving statistics still have their initial values, and training will move "
                f"them. To predict before that, run {cure}."
            )
        else:
            yield f"The moving {lie(training)}, so {cure} is due."
    if frozen := [layer for layer in late if not uses_batch(layer)]:
        yield (
            f"The frozen {lie(frozen)}. Check the preprocessing. If the data is of a new kind, "
            "consider measuring them afresh before you freeze them."
        )
