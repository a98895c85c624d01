"""How the examples read one image or mask: as it was meant, or not at all."""

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tools import launch

pytestmark = pytest.mark.once
RAMP = np.array([[0, 51, 255]])


@pytest.fixture
def pictures(monkeypatch):
    monkeypatch.syspath_prepend(launch.ROOT / "examples")
    import pictures

    return pictures


def saved(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)
    return path


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        ("8.png", "u2", 255),
        ("12.png", "u2", 4095),
        ("float.tif", "f4", 1.0),
        ("signed.tif", "i4", 5000),
    ],
)
def test_an_image_of_unknown_range_needs_its_white(pictures, tmp_path, name, dtype, white):
    path = saved(tmp_path / name, (RAMP * white / 255).astype(dtype))
    with pytest.raises(SystemExit, match=f"{name} holds values from 0 to .*--white"):
        pictures.read(path)
    np.testing.assert_array_equal(np.asarray(pictures.read(path, white))[..., 0], RAMP)
    with pytest.raises(SystemExit, match=f"{name} .*between 0 and --white"):
        pictures.read(path, white / 2)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_all_16_bits_need_no_option(pictures, tmp_path, name):
    path = saved(tmp_path / name, (RAMP * 257).astype("u2"))
    np.testing.assert_array_equal(np.asarray(pictures.read(path))[..., 0], RAMP)


def test_negative_values_do_not_wrap(pictures, tmp_path):
    path = saved(tmp_path / "a.tif", np.int8([[-3, 5]]).view("u1"), tiffinfo={339: 2})
    with pytest.raises(SystemExit, match="a.tif holds values from -3 to 5"):
        pictures.read(path, 127)
    assert pictures.read_mask(path).tolist() == [[-3, 5]]


def test_colours_in_the_low_bits_are_refused(pictures, tmp_path):
    pixels = np.stack([RAMP] * 3, -1).astype("u2")
    (path := tmp_path / "a.png").write_bytes(tf.io.encode_png(pixels).numpy())
    for read in (pictures.read, pictures.read_mask):
        with pytest.raises(SystemExit, match="a.png .*Save it with 8 bits"):
            read(path)


def test_black_and_white_show_on_transparent(pictures, tmp_path):
    path = saved(tmp_path / "a.png", np.uint8([[[0, 255], [0, 0], [255, 0], [255, 255]]]))
    assert np.asarray(pictures.read(path))[0, :, 0].tolist() == [0, 128, 128, 255]


def test_a_mask_whose_classes_would_merge_is_refused(pictures, tmp_path):
    with pytest.raises(SystemExit, match="a.tif holds fractions"):
        pictures.read_mask(saved(tmp_path / "a.tif", np.float32([[0, 0.5]])))
    mask = Image.fromarray(np.uint8([[0, 1, 2]]))
    mask.putpalette([0, 0, 0, 9, 9, 9, 9, 9, 9])
    mask.save(tmp_path / "a.png")
    with pytest.raises(SystemExit, match="palette of .*a.png"):
        pictures.read_mask(tmp_path / "a.png")
