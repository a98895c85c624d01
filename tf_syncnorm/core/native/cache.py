"""Keeps what was built in the user's cache, which many processes and machines may share.

A folder's name is a digest of all that went into the build: the sources, and a *recipe* of flags
and versions. So a stale build is never found. A file's name holds a digest of its content, and the
file appears whole or not at all. So a damaged one is noticed before it is loaded, and built again.

The digests stop accidents but no attacker, and these files are run. So nothing is taken from a
place where any user of the machine could have put it.
"""

import contextlib
import glob
import hashlib
import os
import stat
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

SOURCES = Path(__file__).parent / "src"
_NAME = "tf_syncnorm"


class Unavailable(RuntimeError):
    """The native ops cannot run. The message names the cause and the cure."""


def homes() -> list[Path]:
    """The user's cache, and a place for users who have none, as under `docker run -u 1000`."""
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    found = [Path(usual).absolute()]
    with contextlib.suppress(FileNotFoundError):  # There is no folder for temporary files.
        found.append(Path(tempfile.gettempdir(), f"{_NAME}-{os.geteuid()}"))
    return found


def fetch(
    names: Sequence[str], recipe: object, what: str, make: Callable[[], Sequence[bytes]]
) -> list[Path]:
    """The files `names`, which `make` builds from the sources and `recipe` if any is missing."""
    for home in homes():
        if found := _intact(home, recipe, names):
            return found
    home, refusals = _writable_home(recipe)
    folder = _folder(home, recipe)
    try:
        with _locked(folder):
            # Another process may have built them while this one waited for the lock.
            if found := _intact(home, recipe, names):
                return found
            line = "".join([f"building {what}, once, into {folder}", *map(". {}".format, refusals)])
            print(f"{_NAME}: {line}", file=sys.stderr, flush=True)
            return [_store(folder, *pair) for pair in zip(names, make(), strict=True)]
    except OSError as error:
        raise _no_room([f"They cannot be kept in {folder}: {error}"]) from error


def writable_folder(recipe: object) -> Path:
    """A folder of this user's that belongs to these sources and `recipe`."""
    return _folder(_writable_home(recipe)[0], recipe)


def _folder(home: Path, recipe: object) -> Path:
    sources = [(file.name, file.read_bytes()) for file in sorted(SOURCES.iterdir())]
    return home / _NAME / "kernels" / _digest(repr((sources, recipe)).encode())


def _writable_home(recipe: object) -> tuple[Path, list[str]]:
    """The first of `homes` that serves, and why those before it do not."""
    refusals: list[str] = []
    for home in homes():
        folder = _folder(home, recipe)
        try:
            for part in (*reversed(folder.parents), folder):
                if not part.is_dir():
                    part.mkdir(0o755, exist_ok=True)
                _check_private(home, part)
            tempfile.TemporaryFile(dir=folder).close()
            return home, refusals
        except OSError as error:
            refusals.append(f"They cannot be kept in {home}: {error}")
    raise _no_room(refusals)


def _no_room(causes: list[str]) -> Unavailable:
    cure = "Set XDG_CACHE_HOME to a folder of your own that has room."
    return Unavailable(". ".join([*causes, cure]))


def _check_private(home: Path, path: Path) -> None:
    """Raises if any user could have made or changed `path`, which is above or in `home`.

    A folder above may be open to all, as /tmp is, but then all below it must be ours or root's.
    So may `home` itself, if its sticky bit keeps others from replacing what is ours.
    """
    below_open = False
    for part in (*reversed(path.parents), path):
        if below_open and part.lstat().st_uid not in (0, os.geteuid()):
            raise PermissionError(f"{part} is another user's, in a folder that is open to all")
        mode = part.stat().st_mode
        if mode & stat.S_IWOTH:
            if part not in home.parents and not (part == home and mode & stat.S_ISVTX):
                raise PermissionError(f"every user can write to {part}, so no code is run from it")
            below_open = True


def _intact(home: Path, recipe: object, names: Sequence[str]) -> list[Path]:
    """The files `names` in `home`, if all are there, private and undamaged. Otherwise none."""
    folder, found = _folder(home, recipe), {}
    for name in names:
        # Unlike `Path.glob`, this finds nothing in a folder that may not be read, and goes on.
        for file in map(folder.joinpath, glob.glob(f"*-{name}", root_dir=folder)):
            with contextlib.suppress(OSError):
                _check_private(home, file)
                if file.name == f"{_digest(file.read_bytes())}-{name}":
                    found[name] = file
    return list(found.values()) if len(found) == len(names) else []


def _store(folder: Path, name: str, content: bytes) -> Path:
    """Writes under a temporary name, and then renames, so that no reader sees half a file."""
    part = folder / f"{uuid.uuid4().hex}.part"
    part.touch(0o644)
    part.write_bytes(content)
    return part.replace(folder / f"{_digest(content)}-{name}")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lets one process build at a time, so that the ranks of a job do not all compile.

    The system frees the lock if its process dies. Two builds at once would only waste time, so on a
    file system that has no locks, this goes on without one.
    """
    # Windows has no `fcntl`, and must still import this module. It never gets as far as a build.
    import fcntl

    with open(folder / "lock", "w") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
