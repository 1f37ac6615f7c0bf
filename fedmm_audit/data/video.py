"""Frames from a video file or a directory of images."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from fedmm_audit.data.extras import import_optional
from fedmm_audit.data.images import check_pixel_count, open_image

_MAX_FRAME_RATE = 1000
_FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
# MMAction2 and DenseFlow write these beside the RGB frames.
_OPTICAL_FLOW_NAME = re.compile(r"(flow(_[xy])?|[xy])_\d+")


@contextmanager
def open_container(path: Path) -> Iterator[Any]:
    av = import_optional("av", "video", "Reading video, or sound in this format,")
    try:
        # A playlist with a video suffix could otherwise make FFmpeg open URLs.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container:
            yield container
    except av.FFmpegError as error:
        raise ValueError(f"cannot be decoded: {error.strerror}") from None


def list_frame_files(directory: Path) -> list[Path]:
    """A directory's images other than optical flow, with `2.png` before `10.png`."""

    def pad_numbers(file: Path) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name)

    images = (file for file in directory.glob("[!.]*") if file.suffix.lower() in _FRAME_SUFFIXES)
    frames = (file for file in images if not _OPTICAL_FLOW_NAME.fullmatch(file.stem))
    return sorted(frames, key=pad_numbers)


def read_frames(path: Path, stride: int | None, max_frames: int) -> list[Image.Image]:
    """Every `stride`th frame; without a stride, one a second, or spread over a whole directory."""
    if path.is_dir():
        files = list_frame_files(path)
        if not files:
            raise ValueError("holds no frames; optical flow, such as flow_x_00001.jpg, is not read")
        stride = stride or max(1, len(files) // max_frames)
        frames = [open_image(file) for file in files[::stride][:max_frames]]
    else:
        frames = _decode_frames(path, stride, max_frames)
    if not frames:
        raise ValueError("holds no frames")
    return frames


def _decode_frames(path: Path, stride: int | None, max_frames: int) -> list[Image.Image]:
    with open_container(path) as container:
        if not container.streams.video:
            return []
        track = container.streams.video[0]
        rate = min(float(track.guessed_rate or 1), _MAX_FRAME_RATE)
        stride = stride or max(1, round(rate))
        kept = islice(container.decode(track), 0, (max_frames - 1) * stride + 1, stride)
        return [_convert_frame(frame) for frame in kept]


def _convert_frame(frame: Any) -> Image.Image:
    check_pixel_count(frame.width, frame.height)
    return frame.to_image().rotate(frame.rotation, expand=True)
