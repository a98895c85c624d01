import re
import sys

import numpy as np
import pytest
from PIL import Image

from tools import launch

pytestmark = pytest.mark.once


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(launch.ROOT / "examples")
    import demo

    return demo


@pytest.mark.slow
@pytest.mark.processes
def test_synchronisation_rescues_one_image_a_replica(tmp_path):
    plot = tmp_path / "new" / "curves.png"
    command = [*launch.AS_USERS, sys.executable, "examples/demo.py"]
    output = launch.run(*command, "--steps", 300, "--plot", plot)
    plain, synchronised = map(float, re.findall(r"batch norm: (\S+)", output))
    assert "4 replicas, 1 image each" in output
    assert synchronised > 0.9 and synchronised > plain + 0.1
    assert Image.open(plot).size == (600, 400)


def test_a_folder_of_assorted_images_is_read(demo, tmp_path):
    kinds = {"a.JPG": "RGB", "b.png": "RGBA", "c.bmp": "L", "deep/d.gif": "P", "e.tif": "CMYK"}
    for label, colour in (("dark", "black"), ("light é", "white"), (".hidden", "red")):
        (tmp_path / label / "deep").mkdir(parents=True)
        for i, (name, mode) in enumerate(kinds.items()):
            Image.new("RGB", (9 + i, 40), colour).convert(mode).save(tmp_path / label / name)
        (tmp_path / label / "._a.JPG").write_text("not an image")
        (tmp_path / label / "notes.txt").write_text("not an image")
    Image.fromarray(np.full((5, 5), 300, "uint16")).save(tmp_path / "dark/sixteen_bits.png")
    images, labels = map(np.concatenate, zip(*demo.load_folder(tmp_path), strict=True))
    assert images.shape == (11, 32, 32, 3)
    np.testing.assert_allclose(images.mean((1, 2, 3)), labels, atol=0.01)

    (tmp_path / "dark/broken.png").write_text("not an image")
    with pytest.raises(SystemExit, match="broken.png"):
        demo.load_folder(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/cats/a.png", "Val/cats/a.png"], "Val and train, which are parts of a data set"),
        (["train/a.png", "bus/a.png", "car/a.HEIC"], "car/a.HEIC, a .HEIC file"),
        (["train/a.png", "bus/a.png", "car/a.xyz"], "car holds no image"),
    ],
)
def test_no_class_is_invented_or_dropped(demo, tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / name, "PNG")
    with pytest.raises(SystemExit, match=message):
        demo.load_folder(tmp_path)


def test_a_folder_without_classes_is_explained(demo, tmp_path):
    with pytest.raises(SystemExit, match="a subfolder for each class"):
        demo.load_folder(tmp_path / "missing")
