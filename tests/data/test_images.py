import numpy as np
import pytest
from PIL import Image

from fedmm_audit.data.images import read_pixels


@pytest.fixture
def round_trip(tmp_path):
    def save_and_read(image, name="image.png", **options):
        image.save(tmp_path / name, **options)
        return read_pixels(tmp_path / name, 8)

    return save_and_read


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK"])
def test_colour_modes(round_trip, mode):
    pixels = round_trip(Image.new("RGB", (20, 20), "red").convert(mode), "image.tif")
    assert (pixels.shape, pixels.dtype) == ((3, 8, 8), np.float32)
    assert pixels.mean(axis=(1, 2)).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [("a.png", np.uint8(51)), ("a.png", np.uint16(13107)), ("a.tif", np.float32(0.2))],
)
def test_grey_of_any_depth_has_one_channel_and_the_same_scale(round_trip, name, value):
    pixels = round_trip(Image.fromarray(np.full((8, 8), value)), name)
    assert pixels == pytest.approx(np.full((1, 8, 8), 0.2))


def test_transparency_shows_white(round_trip):
    assert round_trip(Image.new("RGBA", (8, 8), (255, 0, 0, 0))).min() == 1
    assert round_trip(Image.new("P", (8, 8)), transparency=0).min() == 1


def test_a_wide_image_is_padded_and_exif_turns_it(round_trip):
    wide = Image.new("L", (16, 8))
    upright = round_trip(wide)[0]
    assert upright.mean(axis=1).tolist() == [1, 1, 0, 0, 0, 0, 1, 1]
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(round_trip(wide, "turned.jpg", exif=exif)[0], upright.T)


def test_a_thin_image_keeps_a_line(round_trip):
    assert (round_trip(Image.new("L", (1000, 1))) == 0).sum() == 8


def test_unusable_images_are_rejected(round_trip):
    with pytest.raises(ValueError, match="outside 0-1"):
        round_trip(Image.new("F", (8, 8), 3.0), "a.tif")
    with pytest.raises(ValueError, match="not an image"):
        round_trip(Image.new("L", (8, 8)), "a.eps")


@pytest.mark.parametrize(
    "values",
    [
        np.full((8, 8, 3), 0.2),
        np.full((8, 8, 1), 51),
        np.full((16, 16), 13107, np.uint16),
        np.full((8, 8, 4), (0, 0, 0, 204), np.uint8),
    ],
    ids=["floats", "integers", "16 bits", "transparent"],
)
def test_arrays_are_scaled_as_files_are(values):
    assert read_pixels(values, 8) == pytest.approx(np.full((1, 8, 8), 0.2))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.zeros((3, 8, 8)), "not pixels as"),
        (np.zeros(8), "not pixels as"),
        (np.full((8, 8, 3), 255.0), "outside 0-1"),
        (np.full((8, 8, 3), np.nan), "outside 0-1"),
    ],
)
def test_unusable_arrays_are_rejected(values, cause):
    with pytest.raises(ValueError, match=cause):
        read_pixels(values, 8)
