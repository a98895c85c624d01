"""The decisions of `install-horovod`, on a made-up machine. Nothing is compiled."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tf_syncnorm.__main__ import main
from tf_syncnorm._commands import install_horovod as tool
from tools.launch import ROOT

pytestmark = pytest.mark.once

PATCH = """The reason.

--- a/file.txt
+++ b/file.txt
@@ -1,2 +1,2 @@
 one
-two
+2
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A GPU, `nvcc` and NVIDIA's NCCL wheel, each of which a test can take away."""
    for name in [name for name in os.environ if name.startswith("HOROVOD")]:
        monkeypatch.delenv(name)
    programs = {
        "nvidia-smi": "GPU 0: H100. CUDA Version: 12.8",
        "nvcc": "tools, release 12.5\n#$ _HERE_=/toolkit/bin",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "nvidia/nccl/include").mkdir(parents=True)
    (tmp_path / "nvidia/nccl/include/nccl.h").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(tool, "SYSTEM_PREFIXES", (str(tmp_path),))
    return tmp_path


def test_gpus_get_nccl_unless_the_user_declines(machine):
    settings = tool.build_settings("tensorflow-2.22.0", cpu=False)
    assert settings["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert settings["HOROVOD_CUDA_HOME"] == "/toolkit"
    assert settings["HOROVOD_NCCL_HOME"] == str(machine / "nvidia/nccl")
    assert "NCCL" not in tool.build_settings("tensorflow-2.22.0", cpu=True).values()


def test_without_gpus_nccl_is_built_only_on_request(machine, monkeypatch, capsys):
    (machine / "nvidia-smi").unlink()
    assert "NCCL" not in tool.build_settings("tensorflow-2.22.0", cpu=False).values()
    assert not capsys.readouterr().err
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    assert "HOROVOD_NCCL_HOME" in tool.build_settings("tensorflow-2.22.0", cpu=False)
    with pytest.raises(SystemExit, match="--cpu contradicts HOROVOD_GPU_OPERATIONS"):
        tool.build_settings("tensorflow-2.22.0", cpu=True)


@pytest.mark.parametrize(
    ("tensorflow", "spoil", "reason"),
    [
        ("tensorflow_cpu-2.22.0", lambda _: None, "tensorflow_cpu-2.22.0 cannot use GPUs"),
        ("tensorflow-2.22.0", lambda root: (root / "nvcc").unlink(), "`nvcc` is missing"),
        ("tensorflow-2.22.0", lambda root: shutil.rmtree(root / "nvidia"), "NCCL is missing"),
        (
            "tensorflow-2.22.0",
            lambda root: (root / "nvcc").write_text("#!/bin/sh\necho release 13.0\n"),
            "the driver runs only CUDA 12",
        ),
    ],
)
def test_what_a_gpu_build_lacks_is_named(machine, monkeypatch, capsys, tensorflow, spoil, reason):
    spoil(machine)
    assert "NCCL" not in tool.build_settings(tensorflow, cpu=False).values()
    assert reason in capsys.readouterr().err
    monkeypatch.setenv("HOROVOD_GPU_OPERATIONS", "NCCL")
    with pytest.raises(SystemExit, match=reason):
        tool.build_settings(tensorflow, cpu=False)


@pytest.mark.parametrize("operations", [None, "NCCL", "MPI"])
@pytest.mark.parametrize(
    ("gpus", "listed", "refusal"),
    [
        ("7.0", None, "capability 7.0.*older toolkit"),
        ("8.6 9.0 12.1", None, None),
        ("8.6 9.0", "80", None),
        ("9.0 8.0", "86,90", "capability 8.0.*Add 80 to HOROVOD_BUILD_CUDA_CC_LIST"),
        ("8.9", "75,90", "capability 8.9"),
        ("9.0", "9.0", "a list such as 80,90"),
    ],
)
def test_a_build_with_no_code_for_a_gpu_is_refused(
    machine, monkeypatch, operations, gpus, listed, refusal
):
    for program, lines in {"nvidia-smi": gpus, "nvcc": "sm_75 sm_80 sm_90 sm_120"}.items():
        with open(machine / program, "a") as script:
            script.write(f"printf '%s\\n' {lines}\n")
    for name, value in {tool.CAPABILITIES: listed, "HOROVOD_GPU_ALLREDUCE": operations}.items():
        if value:
            monkeypatch.setenv(name, value)
    if refusal:
        with pytest.raises(SystemExit, match=refusal):
            tool.build_settings("tensorflow-2.22.0", cpu=False)
    else:
        assert (operations or "NCCL") in tool.build_settings("tensorflow-2.22.0", False).values()


def test_a_patch_changes_whole_lines(tmp_path):
    (tmp_path / "a.patch").write_text(PATCH)
    (tmp_path / "file.txt").write_text("none\ntwo\none\ntwo\n")
    tool.apply_patch(tmp_path / "a.patch", tmp_path)
    assert (tmp_path / "file.txt").read_text() == "none\ntwo\none\n2\n"


@pytest.mark.parametrize(
    ("patch", "text"),
    [
        (PATCH, "one\n2\n"),
        (PATCH, "one\ntwo\none\ntwo\n"),
        (PATCH, None),
        (PATCH.partition("@@")[0], "one\ntwo\n"),
        ("Only a reason.\n", "one\ntwo\n"),
    ],
    ids=["changed", "ambiguous", "missing file", "no hunk", "no diff"],
)
def test_a_patch_that_does_not_apply_is_an_error(tmp_path, patch, text):
    (tmp_path / "a.patch").write_text(patch)
    if text:
        (tmp_path / "file.txt").write_text(text)
    with pytest.raises(SystemExit, match="a.patch"):
        tool.apply_patch(tmp_path / "a.patch", tmp_path)


def test_each_patch_gives_its_reason_and_a_change_to_it_asks_for_a_new_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(tool, "PATCHES", shutil.copytree(tool.PATCHES, tmp_path / "patches"))
    keys = [tool.wheel_key("tensorflow-2.22.0", {})]
    for file in tool.PATCHES.glob("*.*"):
        assert file.read_text().partition("--- a/")[0].strip(), file
        file.write_text(file.read_text() + "\n")
        keys.append(tool.wheel_key("tensorflow-2.22.0", {}))
    assert len(set(keys)) == len(keys) > 1


@pytest.fixture
def run(machine, monkeypatch):
    """Runs the command beside a stand-in Horovod, and says whether it installed its own."""

    def run(*options, installed, built=""):
        site, calls = machine / "site", []
        (site / "horovod").mkdir(parents=True, exist_ok=True)
        (site / "horovod/__init__.py").touch()
        for framework, source in installed.items():
            (site / f"horovod/{framework}.py").write_text(source)

        def build(wheels, _):
            wheels.mkdir(parents=True)
            with zipfile.ZipFile(wheels / "horovod-0.whl", "w") as wheel:
                wheel.writestr("horovod/__init__.py", "")
                wheel.writestr("horovod/tensorflow/keras.py", built)

        monkeypatch.setenv("PYTHONPATH", str(site))
        monkeypatch.setattr(tool, "tensorflow_build", lambda: "tensorflow-2.22.0")
        monkeypatch.setattr(tool.metadata, "version", lambda _: "0.27.0")
        monkeypatch.setattr(tool, "build", build)
        monkeypatch.setattr(tool, "pip", lambda *arguments: calls.extend(arguments))
        try:
            main(["install-horovod", "--wheels", str(machine / "wheels"), *options])
        except SystemExit as end:
            if end.code:
                assert "--force-reinstall" not in calls
                raise
        return "--force-reinstall" in calls

    return run


@pytest.mark.parametrize("framework", ["tensorflow", "torch"])
def test_a_working_horovod_stays_unless_told(run, capsys, framework):
    assert not run(installed={framework: ""})
    assert "with NCCL, pass --replace" in capsys.readouterr().out
    assert run("--replace", installed={framework: ""})


def test_a_broken_horovod_is_replaced(run):
    assert run(installed={"tensorflow": "raise ImportError"})


def test_a_wheel_that_does_not_load_replaces_nothing(run):
    with pytest.raises(SystemExit, match="undefined symbol"):
        run("--replace", installed={"tensorflow": ""}, built="raise OSError('undefined symbol')")


def test_the_script_starts_where_no_package_is_installed(tmp_path):
    command = [sys.executable, "-I", "-S", ROOT / "tools/install_horovod.py", "--replace", "--cpu"]
    done = subprocess.run([*command, "--wheels", "."], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "`pip install tensorflow` first" in done.stderr
