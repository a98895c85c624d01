"""examples/segmentation.py, and how it reads a user's folders."""

import re

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.support.helpers import KERAS_3, keras_3_before
from tools import launch

pytestmark = pytest.mark.once


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(launch.ROOT / "examples")
    import segmentation

    return segmentation


@pytest.fixture
def folders(tmp_path):
    """Ten images of ten sizes. The left of each is red and of class 1, the rest green."""
    images, masks = tmp_path / "images", tmp_path / "masks"
    images.mkdir(), masks.mkdir()
    for i in range(10):
        left = np.tile(np.arange(30 - i) < 12, (20 + i, 1))
        pixels = np.where(left[..., None], [250, 0, 0], [0, 250, 0])
        Image.fromarray(pixels.astype("u1")).save(images / f"{i}.png")
        Image.fromarray(left.astype("u1")).save(masks / f"{i}.png")
    return images, masks


@pytest.mark.slow
@pytest.mark.processes
def test_it_learns_from_folders_and_saves_a_model_that_predicts(example, folders, tmp_path):
    images, masks = folders
    flags = "--images", images, "--masks", masks, "--steps", 40, "--out", tmp_path / "out"
    # So few steps would not repay compiling.
    output = launch.run(launch.PYTHON, example.__file__, *flags)
    scores = dict(re.findall(r"Mean IoU with (\w+) norm: (\S+)", output))
    assert list(scores) == ["plain", "synchronised", "group"]
    assert min(map(float, scores.values())) > 0.9
    assert "OK: nothing looks unintended" in output
    assert Image.open(tmp_path / "out/predictions.png").height == 800

    inputs, labels, real = example.pad(example.scenes.read(images, masks, 256)[:2])
    saved = tf.saved_model.load(str(tmp_path / "out/model"))
    if not KERAS_3 or keras_3_before(10):  # Its `export` turns a dictionary of inputs into a list.
        inputs = tf.nest.flatten(inputs)
    assert np.average(np.argmax(saved.serve(inputs), -1) == labels, weights=real) > 0.95


def test_the_padding_changes_no_real_pixel(example):
    model, scenes = example.network(example.NORMS["synchronised"], 4), example.scenes.compose(3)
    assert len({labels.shape for _, labels in scenes}) == 3
    inputs, _, real = example.pad(scenes)
    tight, loose = (
        {
            k: np.pad(v, [(0, 0), (0, n), (0, n), (0, 0)][: v.ndim]).astype("f4")
            for k, v in inputs.items()
        }
        for n in (32, 64)
    )
    tight, loose = (model(x, training=True).numpy() for x in (tight, loose))
    box = np.s_[:, : real.shape[1], : real.shape[2]]
    np.testing.assert_allclose(tight[box][real > 0], loose[box][real > 0], atol=1e-4)


def test_files_as_people_save_them_give_the_same_labels(example, folders):
    images, masks = folders
    clean = example.scenes.read(images, masks, 256)
    assert all((labels == (image[..., 0] > 0)).all() for image, labels in clean)

    Image.open(images / "0.png").save(images / "0.JPG")
    (images / "0.png").unlink()
    (masks / "1.png").rename(masks / "1.PNG")
    for name, mode in {"2": "RGB", "3": "P", "4": "RGBA", "5": "I;16"}.items():
        Image.open(masks / f"{name}.png").convert(mode).save(masks / f"{name}.png")
    for stray in (images / "._1.png", images / "Thumbs.db", masks / "classes.txt"):
        stray.write_text("not an image")
    for (_, labels), (_, wanted) in zip(
        example.scenes.read(images, masks, 256), clean, strict=True
    ):
        np.testing.assert_array_equal(labels, wanted)


@pytest.mark.parametrize(
    ("pixels", "unlabelled", "wanted"),
    [
        ([0, 255], None, [0, 1]),
        ([0, 128, 255], None, [0, 1, 2]),
        ([0, 7, 255], "255", [0, 1, -1]),
        ([[0, 0, 0], [128, 0, 0], [0, 128, 0], [255] * 3], None, [0, 3, 2, 1]),
        ([[0, 0, 0], [128, 0, 0], [224, 224, 192]], "#e0e0c0", [0, 1, -1]),
        ([[0, 0, 0, 255], [0, 0, 0, 0]], None, [1, 0]),
    ],
)
def test_values_and_colours_become_classes(example, folders, pixels, unlabelled, wanted):
    for folder in folders:
        for path in folder.iterdir():
            Image.fromarray(np.array([pixels], "u1")).save(path)
    Image.open(path).quantize().save(path)  # As a PNG optimiser would.
    scenes = example.scenes.read(*folders, 256, unlabelled and example.pictures.value(unlabelled))
    assert [labels.tolist() for _, labels in scenes] == [[wanted]] * 10


def test_an_unlabelled_value_that_no_mask_holds_is_refused(example, folders):
    with pytest.raises(SystemExit, match="No mask holds --unlabelled 255. They hold: 0, 1"):
        example.scenes.read(*folders, 256, example.pictures.value("white"))


def as_jpeg(path):
    Image.open(path).save(path.with_suffix(".jpg"))
    path.unlink()


@pytest.mark.parametrize(
    ("path", "spoil", "message"),
    [
        ("masks/3.png", lambda path: path.unlink(), "images/3.png has no mask"),
        ("masks/3.png", lambda path: path.write_text("?"), "Cannot read .*masks/3.png"),
        ("images/3.png", lambda p: p.write_bytes(p.read_bytes()[:60]), "read .*images/3.png"),
        ("masks/3.png", Image.new("L", (5, 6)).save, "masks/3.png is 5 × 6 .*/3.png is 27 × 23"),
        ("masks/3.png", as_jpeg, "masks/3.jpg is a JPEG"),
        ("images/3.bmp", Image.new("L", (5, 6)).save, "3.bmp and .*3.png have the same name"),
        ("images/3.png", lambda path: path.unlink(), "masks/3.png has no image"),
    ],
)
def test_a_bad_file_is_named(example, folders, tmp_path, path, spoil, message):
    spoil(tmp_path / path)
    with pytest.raises(SystemExit, match=message):
        example.scenes.read(*folders, 256)
