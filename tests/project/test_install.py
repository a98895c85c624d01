"""Each kind of package installs into an empty environment outside the checkout."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tf_syncnorm._commands import install_horovod
from tf_syncnorm._compat import versions
from tf_syncnorm.core.native.cache import SOURCES
from tools.launch import ROOT

pytestmark = [pytest.mark.once, pytest.mark.processes]

TRAIN = """
import contextlib, io, sys
import numpy as np, tensorflow as tf

with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
    import tf_syncnorm as sn
assert sn.__file__.startswith(sys.prefix), sn.__file__
assert not out.getvalue() and "horovod" not in sys.modules

# This fails if the import has touched a device.
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = tf.keras.Sequential([tf.keras.Input((1,)), sn.SyncBatchNormalization(momentum=0.0)])
    model.compile("sgd", "mse")
x = np.array([[1], [3], [5], [7]], "float32")
model.fit(x, x, batch_size=4, verbose=0)
print(np.ravel(model.get_weights()[2:]).tolist())
"""


def call(*command, cwd, check=True):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600
    )
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout if check else done.stderr


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    source = shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "build"))
    call(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    return {
        "wheel": next(folder.glob("*.whl")),
        "source": next(folder.glob("*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }


@pytest.fixture(scope="module")
def tensorflow_alone(tmp_path_factory):
    """What `pip install tensorflow` would put in place, as links: that takes a minute."""
    folder, waiting = tmp_path_factory.mktemp("tensorflow"), ["tensorflow"]
    while waiting:
        package = metadata.distribution(waiting.pop())
        tops = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
        if fresh := [top for top in tops if not (folder / top).exists()]:
            for top in fresh:
                (folder / top).symlink_to(package.locate_file(top))
            needs = map(Requirement, package.requires or ())
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    assert not (folder / "pytest").exists()
    return folder


def test_the_wheel_is_pure_typed_and_leaves_tensorflow_alone(packages):
    assert packages["wheel"].name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(packages["wheel"]) as wheel:
        names = wheel.namelist()
        lines = wheel.read(next(n for n in names if n.endswith("METADATA"))).decode().splitlines()
    assert "tf_syncnorm/py.typed" in names
    assert any(name.endswith("LICENSE") for name in names)
    assert all(name.startswith("tf_syncnorm") for name in names)
    fields = {line.partition(":")[0] for line in lines}
    assert {"Summary", "Author", "License", "Requires-Python", "Classifier"} <= fields
    assert all("extra ==" in line for line in lines if line.startswith("Requires-Dist"))


def test_both_packages_hold_the_native_sources_and_every_patch_for_horovod(packages):
    files = *install_horovod.PATCHES.glob("*.*"), *SOURCES.iterdir()
    wanted = {file.relative_to(ROOT).as_posix() for file in files}
    assert len(wanted) > 10
    with zipfile.ZipFile(packages["wheel"]) as wheel, tarfile.open(packages["source"]) as source:
        assert wanted <= set(wheel.namelist())
        assert wanted <= {name.partition("/")[2] for name in source.getnames()}


@pytest.mark.parametrize("kind", ["wheel", "source", pytest.param("git", marks=pytest.mark.slow)])
def test_each_kind_installs_whole_and_the_wheel_trains_on_two_replicas(
    packages, tensorflow_alone, tmp_path, monkeypatch, kind
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    call(*pip, "install", packages[kind], cwd=tmp_path)
    installed = json.loads(call(*pip, "list", "--format=json", cwd=tmp_path))
    assert [package["name"].replace("-", "_") for package in installed] == ["tf_syncnorm"]
    error = call(python, "-c", "import tf_syncnorm", cwd=tmp_path, check=False)
    assert "run `pip install tensorflow`" in error

    site = next(tmp_path.glob("env/lib/*/site-packages"))
    # A git URL gives the last commit, and the others the working tree.
    listing = ["ls-tree", "-r", "--name-only", "HEAD"] if kind == "git" else ["ls-files"]
    files = call("git", *listing, "tf_syncnorm", cwd=ROOT).split()
    assert files and [file for file in files if not (site / file).exists()] == []
    if kind == "wheel":
        (site / "tensorflow.pth").write_text(str(tensorflow_alone))
        assert call(python, "-c", TRAIN, cwd=tmp_path).splitlines()[-1] == "[4.0, 5.0]"
        check = ("-m", "tf_syncnorm", "check", "--only", "rank_2", "--no-benchmark")
        output = call(python, *check, cwd=tmp_path)
        assert "CPU:0, CPU:1" in output and "Kernels: native" in output and "PASSED" in output


@pytest.mark.parametrize(
    ("build", "cure"),
    [
        ("tensorflow", "`pip install 'tensorflow>=2.15'`"),
        ("tensorflow-cpu", "`pip install 'tensorflow-cpu>=2.15'`"),
        (
            "tensorflow-gpu",
            r"uninstall tensorflow-gpu && pip install 'tensorflow\[and-cuda\]>=2.15'",
        ),
    ],
)
def test_an_old_version_is_named_with_its_cure(tmp_path, monkeypatch, build, cure):
    record = tmp_path / "build-2.9.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {build}\n")
    (record / "top_level.txt").write_text("tensorflow\n")
    monkeypatch.syspath_prepend(tmp_path)
    versions.require_version("tensorflow", "2.15.0rc1", (2, 15))
    with pytest.raises(ImportError, match=f"{cure}.*tensorflow 2.9.1"):
        versions.require_version("tensorflow", "2.9.1", (2, 15))


@pytest.mark.newest
def test_legacy_keras_that_is_not_installed_is_explained(tensorflow_alone, monkeypatch):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    monkeypatch.setenv("PYTHONPATH", str(tensorflow_alone))
    error = call(sys.executable, "-S", "-c", "import tf_syncnorm", cwd=ROOT, check=False)
    assert "pip install --no-deps 'tf-keras==2." in error


@pytest.mark.newest
def test_keras_on_another_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    error = call(sys.executable, "-c", "import tf_syncnorm", cwd=ROOT, check=False)
    assert "set KERAS_BACKEND=tensorflow. Found: 'jax'" in error
