"""Remembers that a trial on a GPU ended its process, so that the next start does without it.

A *trial* is the short run by which we check our kernels on a device before training uses them. If a
kernel faults, TensorFlow aborts the process, and its message does not say whose kernel it was.
Every restart of the job would end the same way. So a trial keeps a locked file in the cache while
it runs. The lock ends with the process, so a file that is there but not locked is that of a trial
which never ended.

A process that is killed from outside leaves such a file too. To make that mistake rare, a trial
that has passed once is not guarded again. Only a kill during the very first one can be taken for a
fault.
"""

import contextlib
import hashlib
import socket
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import tensorflow as tf

from tf_syncnorm.core.native import cache
from tf_syncnorm.core.native.cache import Unavailable


@contextlib.contextmanager
def guarded(what: str, devices: Sequence[str]) -> Iterator[None]:
    """Runs the trial of `what` on those GPUs, or raises `Unavailable` if an earlier one crashed."""
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    kinds = sorted({str(details.get("device_name")) for details in gpus})
    try:
        # Machines may share a cache without seeing each other's locks. A trial that is running on
        # another would then look dead, so each host has its own folder.
        folder = cache.writable_folder((what, kinds, tf.__version__, socket.gethostname()))
    except Unavailable:
        # Ops that were built ahead of time must also run where nothing can be written.
        yield
        return
    # A machine may have GPUs of several kinds, so a pass on one says nothing about the next.
    passed = folder / f"{hashlib.sha256(','.join(devices).encode()).hexdigest()[:16]}.passed"
    if passed.exists():
        yield
        return
    if any(map(_abandoned, folder.glob("*.trial"))):
        raise Unavailable(
            f"An earlier process ended while it was trying {what} on this kind of GPU, so a "
            f"kernel may have faulted. To try again, delete {folder}. If the process ends again, "
            "please report that."
        )
    path = folder / f"{uuid.uuid4().hex}.part"
    with path.open("w") as file:
        _lock(file)
        # The file gets its name only once it is locked, or another process could take it for dead.
        path = path.rename(path.with_suffix(".trial"))
        try:
            yield
        finally:
            # A fault may also come as an exception, after which the GPU refuses all work. The file
            # then stays, as after an abort.
            if alive := all(map(_alive, devices)):
                path.unlink(missing_ok=True)
    if alive:
        with contextlib.suppress(OSError):  # Without the record, the next trial is guarded too.
            passed.touch()


def _abandoned(path: Path) -> bool:
    try:
        with path.open("r+") as file:
            return _lock(file) and path.exists()  # Its trial may have ended meanwhile.
    except OSError:
        return False


def _lock(file: IO[str]) -> bool:
    """Whether the lock on `file` could be taken.

    On a file system with no locks this is always False, so no trial is taken for a crash there.
    """
    import fcntl  # Windows has none, and builds no native ops.

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _alive(device: str) -> bool:
    """Whether `device` still runs ops."""
    try:
        with tf.device(device):
            tf.identity(1.0).numpy()
    except tf.errors.ResourceExhaustedError:  # A GPU that is full has not faulted.
        return True
    except (tf.errors.OpError, RuntimeError):
        return False
    return True
