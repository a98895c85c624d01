"""The example Dockerfile gives the native ops to a user who has no compiler and no home.

The tests cannot count on Docker. So a folder stands for each stage of the image, and the file's
instructions are carried out there, apart from those that install packages.
"""

import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tf_syncnorm.core.native import compiler
from tools.launch import ROOT

pytestmark = [pytest.mark.once, pytest.mark.processes]

NOBODY = 65534
TRAIN = """
import tensorflow as tf
import tf_syncnorm as sn

model = tf.keras.Sequential([tf.keras.Input((1,)), sn.SyncBatchNormalization(momentum=0.0)])
model(tf.constant([[1.0], [3.0]]), training=True)
print(sn.check(model).kernels, model.get_weights()[2].item())
"""


@pytest.fixture
def folder():
    """Unlike `tmp_path`, it can be reached by another user."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def copying_compiler(folder):
    """A real build takes half a minute. This gives the libraries that the suite has built."""
    built, script = compiler.libraries(), folder / "compiler"
    # The arguments of one library begin with all those of another, so the longest come first.
    recipes = sorted(compiler.recipes().items(), key=lambda item: -len(item[1]))
    cases = (
        f'*{shlex.quote(" ".join(arguments))}*) cat {shlex.quote(str(built[name]))} > "$last";;'
        for name, arguments in recipes
    )
    script.write_text(f'#!/bin/sh\nfor last; do :; done\ncase "$*" in {" ".join(cases)} esac\n')
    script.chmod(0o755)
    return script


def environment(root, variables):
    """That of a process in the image. The package comes from the files that the image copied."""
    own = {name: value.replace("/opt/", f"{root}/opt/") for name, value in variables.items()}
    inherited = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
    return inherited | {"PYTHONPATH": f"{root}/opt/source", "PYTHONDONTWRITEBYTECODE": "1"} | own


def copy(source, target):
    """As in Docker, the files keep their modes."""
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        target.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def build_image(folder):
    """Returns the last stage's folder, and its environment variables."""
    tools = {
        "CXX": str(copying_compiler(folder)),
        "HOME": str(folder / "home of root"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    stages = {}
    for line in (ROOT / "examples/Dockerfile").read_text().splitlines():
        instruction, _, rest = line.partition(" ")
        words = rest.split()
        if instruction == "FROM":
            name = words[2] if "AS" in words else "final"
            root, variables = folder / name, {}
            if words[0] in stages:
                shutil.copytree(stages[words[0]][0], root)
                variables |= stages[words[0]][1]
            stages[name] = root, variables
        elif instruction == "ENV":
            variables.update(word.split("=", 1) for word in words)
        elif instruction == "COPY":
            origin = ROOT
            if words[0].startswith("--from="):
                origin = stages[words.pop(0).removeprefix("--from=")][0]
            for source in words[:-1]:
                copy(origin / source.lstrip("/"), root / words[-1].lstrip("/"))
        elif instruction == "RUN" and words[0] not in ("apt-get", "pip"):
            env = environment(root, variables) | tools
            subprocess.run(rest, shell=True, check=True, cwd=root, env=env, umask=0o022)
        else:
            assert instruction in ("", "#", "ARG", "RUN"), f"This test does not know: {line}"
    return root, variables


def another_user():
    """Only root can start another user's process, and only with a Python that this user may run."""
    other = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    probe = "import importlib.util; assert importlib.util.find_spec('tensorflow')"
    try:
        subprocess.run([sys.executable, "-c", probe], check=True, cwd="/", **other)
    except (OSError, subprocess.CalledProcessError):
        return {}
    return other


@pytest.mark.slow
def test_any_user_of_the_image_trains_with_the_native_ops_and_builds_nothing(folder):
    root, variables = build_image(folder)
    env = environment(root, variables)
    cache = Path(env["XDG_CACHE_HOME"])
    # Other programs need to write there too.
    assert stat.S_IMODE(cache.stat().st_mode) == 0o1777
    # These modes show what another user may do, also where the test cannot become one.
    files = set(cache.rglob("*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o755, 0o644}

    # `docker run --user` gives an unknown user the home "/", which only root may write to.
    env |= {"HOME": "/", "PATH": str(folder / "no programs"), "CXX": ""}
    done = subprocess.run(
        [sys.executable, "-c", TRAIN],
        cwd=root,
        env=env,
        capture_output=True,
        text=True,
        timeout=600,
        **another_user(),
    )
    assert done.stdout.splitlines()[-1:] == ["native 2.0"], done.stderr
    assert "tf_syncnorm: building" not in done.stderr
