from itertools import product

import pytest
from PIL import Image

from fedmm_audit.data.video import read_frames


def get_grey_levels(frames):
    return [frame.getpixel((0, 0))[0] for frame in frames]


def test_a_file_gives_a_frame_a_second_or_every_nth(clip):
    assert get_grey_levels(read_frames(clip, None, 10)) == [0, 80, 160]
    assert get_grey_levels(read_frames(clip, 2, 4)) == [0, 32, 64, 96]


def test_a_directory_is_read_in_numeric_order(tmp_path):
    for number in range(12):
        Image.new("L", (4, 4), number).save(tmp_path / f"frame{number}.png")
    (tmp_path / "notes.txt").touch()
    assert get_grey_levels(read_frames(tmp_path, 5, 10)) == [0, 5, 10]
    assert get_grey_levels(read_frames(tmp_path, None, 4)) == [0, 3, 6, 9]


def test_invalid_videos_are_rejected(clip, tmp_path):
    with pytest.raises(ValueError, match="holds no frames"):
        read_frames(tmp_path, None, 10)
    clip.write_text("junk")
    with pytest.raises(ValueError, match="cannot be decoded"):
        read_frames(clip, None, 10)


@pytest.mark.parametrize("prefixes", [("flow_x", "flow_y"), ("x", "y"), ("flow",)])
def test_optical_flow_is_not_read_as_frames(tmp_path, prefixes):
    for number, prefix in product(range(1, 7), prefixes):
        Image.new("L", (4, 4), 128).save(tmp_path / f"{prefix}_{number:05}.jpg")
    with pytest.raises(ValueError, match="holds no frames; optical flow"):
        read_frames(tmp_path, None, 10)
    for number in range(1, 7):
        Image.new("L", (4, 4), number).save(tmp_path / f"img_{number:05}.jpg")
    assert get_grey_levels(read_frames(tmp_path, 2, 10)) == [1, 3, 5]
