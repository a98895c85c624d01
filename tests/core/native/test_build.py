"""Users do nothing to get the native ops, and lose only speed if they cannot have them."""

import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from unittest import mock

import pytest
import tensorflow as tf

from tests.support.cases import find, step
from tf_syncnorm.__main__ import main
from tf_syncnorm.core.native import cache, compiler, crashes, devices, library, nvrtc
from tf_syncnorm.core.native import ops as native
from tools.launch import PYTHON, run

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    library.load()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache; $HOME"))
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp").chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


@pytest.fixture
def untried(monkeypatch):
    """As in a new process, no device has been tried."""
    for name in ("_cause", "_warn"):
        monkeypatch.setattr(devices, name, functools.cache(getattr(devices, name).__wrapped__))


@pytest.fixture
def unloaded(untried, monkeypatch):
    monkeypatch.setattr(library, "_loaded", [])


def script(folder, body):
    path = folder / "my compiler"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """A quick stand-in for the compiler. This returns how many times the libraries were built."""
    log = tmp_path / "log"
    log.touch()
    body = f'echo >> "{log}"; sleep 0.1; for last; do :; done; echo "$@" > "$last"'
    monkeypatch.setenv("CXX", script(tmp_path, body))
    return lambda: len(log.read_text()) / len(compiler.recipes())


def in_processes(count, target):
    children = [multiprocessing.get_context("fork").Process(target=target) for _ in range(count)]
    for child in children:
        child.start()
    return children


def test_a_build_says_so_in_one_line_and_happens_once(builds, capsys):
    first = compiler.libraries()
    (line,) = capsys.readouterr().err.splitlines()
    assert "building its native ops" in line and os.environ["XDG_CACHE_HOME"] in line
    assert (compiler.libraries(), builds(), capsys.readouterr().err) == (first, 1, "")


def test_what_was_built_needs_no_compiler(builds, monkeypatch):
    first = compiler.libraries()
    monkeypatch.setenv("CXX", "missing")
    assert compiler.libraries() == first


def test_eight_ranks_that_start_together_build_once(builds):
    for child in (children := in_processes(8, compiler.libraries)):
        child.join()
    assert ([child.exitcode for child in children], builds()) == ([0] * 8, 1)


def test_ranks_need_no_locks(builds, monkeypatch):
    def unsupported(*_):
        raise OSError("Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    for child in (children := in_processes(3, compiler.libraries)):
        child.join()
    assert [child.exitcode for child in children] == [0] * 3
    before = builds()
    assert compiler.libraries() and builds() == before


def test_a_build_that_was_killed_holds_nobody_up(builds, tmp_path, monkeypatch):
    started = tmp_path / "started"
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_library", lambda _: (started.touch(), time.sleep(600)))
        (child,) = in_processes(1, compiler.libraries)
    while not started.exists():
        assert child.is_alive()
        time.sleep(0.05)
    os.kill(child.pid, signal.SIGKILL)
    child.join()
    assert compiler.libraries() and builds() == 1


@pytest.mark.parametrize("damage", [lambda b: b[:10], lambda b: b"", lambda b: b"?" + b[1:], None])
def test_a_damaged_file_is_built_again(builds, damage):
    file = compiler.libraries()["ops.so"]
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert b"ops.cc" in compiler.libraries()["ops.so"].read_bytes()
    assert builds() == 2


def test_an_upgrade_or_another_processor_gets_files_of_its_own(builds, tmp_path, monkeypatch):
    folders = [compiler.libraries()["ops.so"].parent]
    (tmp_path / "sources").mkdir()
    for change in (
        (tf, "__version__", "2.99.0"),
        (tf.sysconfig, "get_build_info", lambda: {"is_cuda_build": "other"}),
        (cache, "SOURCES", tmp_path / "sources"),
        (compiler.platform, "machine", lambda: "aarch64"),
    ):
        monkeypatch.setattr(*change)
        folders.append(compiler.libraries()["ops.so"].parent)
    assert len(set(folders)) == 5
    # Processors of one family share the files, and each picks its own as it loads them.
    assert not any(
        "native" in part
        for parts in compiler.recipes().values()
        for part in parts
        if "march" in part
    )


def trains_rightly_with(message):
    case = find("far_from_zero", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for wrap in (lambda f: f, tf.function):
            case.check(0, wrap(step)(case.layer(), *case.inputs(0)))
    said = [str(warning.message) for warning in caught if "native ops" in str(warning.message)]
    assert len(said) == bool(message)
    assert all(part in said[0] for part in message)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (None, ["no C++ compiler named 'missing++'", "another HOME", "apt-get install g++"]),
        ("echo 'a.h: fatal error: no such file' >&2; exit 1", ["a.h: fatal error", "CXX"]),
        ('for last; do :; done; echo text > "$last"', ["They do not load", "Delete"]),
    ],
)
def test_training_goes_on_if_the_build_fails(
    unloaded, tmp_path, monkeypatch, capsys, body, message
):
    monkeypatch.setenv("CXX", script(tmp_path, body) if body else "missing++")
    trains_rightly_with(message)
    with pytest.raises(SystemExit) as end:
        main(["build"])
    assert end.value.code == 1 and message[0] in capsys.readouterr().out


@pytest.mark.parametrize(("text", "mode"), [("#!/bin/sh\n", 0o644), ("\x7fELF", 0o755)])
def test_a_compiler_that_cannot_be_executed_is_named(tmp_path, monkeypatch, text, mode):
    (path := tmp_path / "my compiler").write_text(text)
    path.chmod(mode)
    monkeypatch.setenv("CXX", str(path))
    with pytest.raises(cache.Unavailable, match=f"^The compiler {path} cannot be executed"):
        compiler.libraries()


def test_a_user_with_no_cache_builds_once_among_the_temporary_files(builds, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Unlike the permissions of /, a file stops root too.
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.delenv("XDG_CACHE_HOME")
    first = compiler.libraries()
    assert tmp_path / "tmp" / f"tf_syncnorm-{os.geteuid()}" in first["ops.so"].parents
    assert (compiler.libraries(), builds()) == (first, 1)


def test_training_goes_on_if_nothing_can_be_written(unloaded, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "tmp" / f"tf_syncnorm-{os.geteuid()}").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    trains_rightly_with(["cannot be kept in", "Set XDG_CACHE_HOME"])


@pytest.mark.parametrize("level", range(5), ids=["file", "build", "kernels", "ours", "cache"])
def test_nothing_is_loaded_from_where_every_user_can_write(builds, capsys, level):
    exposed = compiler.libraries()["ops.so"]
    (opened := [exposed, *exposed.parents][level]).chmod(0o777)
    file = compiler.libraries()["ops.so"]
    assert builds() == 2 and not file.stat().st_mode & 0o002
    assert not level or f"every user can write to {opened}" in capsys.readouterr().err
    assert opened not in file.parents and compiler.libraries() and builds() == 2


def test_a_cache_in_a_sticky_folder_must_be_the_users_own(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "tmp"))
    usual = os.umask(0)
    try:
        first = compiler.libraries()
    finally:
        os.umask(usual)
    assert (compiler.libraries(), builds()) == (first, 1)
    if os.geteuid():  # Only root can give a folder away, and root's own folders are trusted.
        monkeypatch.setattr(os, "geteuid", lambda: 4321)
    else:
        os.chown(tmp_path / "tmp/tf_syncnorm", 4321, -1)
    with pytest.raises(PermissionError, match="is another user's"):
        cache._check_private(tmp_path / "tmp", first["ops.so"])


def test_a_trial_that_still_runs_or_that_raised_is_no_crash():
    with pytest.raises(KeyboardInterrupt), crashes.guarded("it", ["CPU:0"]):
        raise KeyboardInterrupt
    with crashes.guarded("it", ["CPU:0"]), crashes.guarded("it", ["CPU:0"]):
        pass


def end_a_trial_with(error, device="CPU:0"):
    """The device gives `error` in the trial, and again when it is asked whether it lives."""
    with (
        mock.patch.object(tf, "identity", side_effect=error(None, None, "from the device")),
        pytest.raises(error),
        crashes.guarded("it", [device]),
    ):
        tf.identity(1.0)


def test_a_device_that_is_full_has_not_crashed():
    end_a_trial_with(tf.errors.ResourceExhaustedError)
    with crashes.guarded("it", ["CPU:0"]):
        pass


def test_a_crash_counts_only_on_its_machine_and_for_devices_that_never_passed(monkeypatch):
    with crashes.guarded("it", ["CPU:0"]):
        pass
    end_a_trial_with(tf.errors.InternalError, "CPU:1")
    with pytest.raises(cache.Unavailable, match="ended while"), crashes.guarded("it", ["CPU:1"]):
        pass
    with crashes.guarded("it", ["CPU:0"]):
        pass
    monkeypatch.setattr(crashes.socket, "gethostname", lambda: "another machine")
    with crashes.guarded("it", ["CPU:1"]):
        pass


@pytest.mark.parametrize(("installed", "chosen"), [((13,), 13), ((12, 13), 12)])
def test_either_nvrtc_is_found(tmp_path, monkeypatch, installed, chosen):
    folders = {12: tmp_path / "nvidia/cuda_nvrtc/lib", 13: tmp_path / "nvidia/cu13/lib"}
    files = {version: folders[version] / f"libnvrtc.so.{version}" for version in installed}
    for file in files.values():
        file.parent.mkdir(parents=True)
        file.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(nvrtc.ctypes, "CDLL", lambda name: os.stat(name) and name)
    assert nvrtc._library.__wrapped__() == str(files[chosen])


@pytest.mark.parametrize("name", ["statistics", "apply", "backward_sums", "backward_apply"])
def test_training_goes_on_if_a_native_op_differs(untried, monkeypatch, name):
    right = getattr(native, name)

    def slightly_wrong(norm, *arguments):
        return right(norm._replace(maps=[x * 1.01 for x in norm.maps]), *arguments)

    monkeypatch.setattr(native, name, slightly_wrong)
    trains_rightly_with(["differs from that of the ordinary ops", "report"])


def test_a_gpu_without_nvrtc_is_told_the_cure(untried, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    monkeypatch.setattr(nvrtc, "_VERSIONS", (99,))
    monkeypatch.setattr(library.Library, "capabilities", property(lambda _: nvrtc.image(90)))
    with pytest.warns(UserWarning, match=r"libnvrtc.so.99.*tensorflow\[and-cuda\]") as caught:
        assert devices.obstacle("GPU:0") and devices.obstacle("GPU:1")
    assert len(caught) == 1 and devices.obstacle("CPU:0") is None


@pytest.mark.parametrize("value", ["0", "False "])
def test_the_switch_builds_nothing_and_warns_of_nothing(unloaded, builds, monkeypatch, value):
    monkeypatch.setenv("TF_SYNCNORM_COMPILE", value)
    trains_rightly_with([])
    assert builds() == 0


def test_a_mistyped_switch_is_named(monkeypatch):
    monkeypatch.setenv("TF_SYNCNORM_COMPILE", "nope")
    with pytest.raises(ValueError, match="must be 0.*or 1.*TF_SYNCNORM_COMPILE='nope'"):
        step(find("even", 1).layer(), *find("even", 1).inputs(0))


FIRST_USE = """
import os, numpy as np, tensorflow as tf, tf_syncnorm as sn
from unittest import mock
from tf_syncnorm.core.native import ops
layers = [sn.SyncBatchNormalization(momentum=0.0), sn.GroupNormalization(1)]
model = tf.keras.Sequential([tf.keras.Input((1,)), *layers])
x = np.float32([[1], [3], [5], [7]])
model(x), model.predict(x, verbose=0)
assert not os.path.exists(os.environ["XDG_CACHE_HOME"] + "/tf_syncnorm")
model.compile("sgd", "mse")
with mock.patch.object(ops, "backward_apply", wraps=ops.backward_apply) as native:
    model.fit(x, x, verbose=0)
print(sorted({call.args[0].groups for call in native.call_args_list[-2:]}), model.get_weights()[3])
"""


@pytest.mark.slow
@pytest.mark.processes
def test_the_first_training_call_builds_with_the_real_compiler_and_no_warning():
    output = run("env", "CXX=c++ -Wall -Wextra -Werror", PYTHON, "-c", FIRST_USE)
    assert output.count("tf_syncnorm: building") == 1 and "[0, 1] [5.]" in output
    cached = run("env", "CXX=false", PYTHON, "-m", "tf_syncnorm", "build")
    assert "CPU:0: the native ops are built" in cached and "tf_syncnorm: building" not in cached
