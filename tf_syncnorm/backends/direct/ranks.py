"""The direct exchange between Horovod's ranks."""

import contextlib
import os
import sys
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends.direct import links, private_horovod
from tf_syncnorm.backends.direct.links import Link, Place
from tf_syncnorm.backends.direct.routers import APART, Router

_ELASTIC = "An elastic job keeps Horovod's all-reduce, which outlives a change of ranks."

_links: dict[Place, Link] = {}


def router(hvd: Any, size: int) -> Router:
    """That of this rank, within its run of `size` ranks."""
    place = Place(hvd.rank(), hvd.size(), size)
    if cause := _hindrance(hvd, place) or links.obstacle():
        return Router(place, cause)
    if place not in _links:
        private_horovod.watch(_sit_out, _leave)
        _links[place] = Link(place, False, _frozen_limit(hvd), _late_limit())
    return Router(place, _links[place])


def watch_early() -> None:
    """Patches `hvd.join()` as soon as there is a layer, before the first message makes a link.

    A `hvd.join()` that was traced before the patch would never tell the links that its rank sits
    out.
    """
    if "horovod.tensorflow" in sys.modules:
        with contextlib.suppress(ImportError):  # Only training needs it, and will raise it.
            private_horovod.watch(_sit_out, _leave)


def groups_may_be_local(hvd: Any, size: int) -> bool:
    """Whether a job on several machines may have each run of `size` ranks on one of them.

    The answer decides which messages a step sends, so it uses only what all ranks see alike.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return False  # A session would not run the moving statistics' all-reduce: nothing needs it.
    several = hvd.local_size() < hvd.size() and not _elastic()
    return several and size < hvd.size() and not (hvd.is_homogeneous() and hvd.local_size() % size)


def _hindrance(hvd: Any, place: Place) -> str | None:
    """Why these ranks should not even try to share memory, or None.

    Horovod tells ranks of one machine by their host's name. That is no proof, which the links seek.
    It only spares a real cluster the trial, whose ops would copy each message from the GPU to the
    host and back.
    """
    if _elastic():
        return _ELASTIC
    if place.size == 1:
        return "There is no other rank."
    first = hvd.rank() - hvd.local_rank()
    here = range(first, first + hvd.local_size())
    return None if place.members[0] in here and place.members[-1] in here else APART


def _elastic() -> bool:
    return os.environ.get("HOROVOD_ELASTIC", "0") != "0"


def _sit_out() -> None:
    """Horovod sends zeros for a rank that has joined. The links must do without it too."""
    for link in _links.values():
        link.sit_out()


def _leave() -> None:
    while _links:
        _links.popitem()[1].leave()


# Horovod cannot time a message that it never sees, so the links take over its two timeouts.


def _frozen_limit(hvd: Any) -> float:
    return float(os.environ.get("HOROVOD_GLOO_TIMEOUT_SECONDS", 30)) if hvd.gloo_enabled() else 0


def _late_limit() -> float:
    """Horovod ignores a limit that is shorter than the time after which it warns."""
    limit = float(os.environ.get("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0))
    warning = float(os.environ.get("HOROVOD_STALL_CHECK_TIME_SECONDS", 60))
    checked = os.environ.get("HOROVOD_STALL_CHECK_DISABLE", "0") == "0"
    return limit if checked and limit >= warning else 0
