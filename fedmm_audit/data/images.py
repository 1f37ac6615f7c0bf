"""Images of any size and mode, as upright RGB."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000
_TOO_LARGE_MESSAGE = f"has more than {MAX_PIXELS:,} pixels"
# Pillow supports other formats, but decodes some of them with external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


def open_image(item: Path | np.ndarray) -> Image.Image:
    """Load `item` as RGB, with its EXIF orientation applied and alpha composited on white."""
    image = (_convert_array(item) if isinstance(item, np.ndarray) else _decode_image(item)).convert(
        "RGBA"
    )
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE_MESSAGE)


def _decode_image(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            check_pixel_count(*stored.size)
            image = ImageOps.exif_transpose(stored)
    except Image.UnidentifiedImageError:
        raise ValueError("is not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE_MESSAGE) from None
    # Pillow's own conversion clips these modes at 255 instead of scaling them.
    if image.mode.startswith(("I", "F")):
        return _to_eight_bits(np.asarray(image), white=1 if image.mode == "F" else 65535)
    return image


def _convert_array(values: np.ndarray) -> Image.Image:
    has_image_shape = values.ndim > 1 and values.shape[2:] in ((), (1,), (3,), (4,))
    if values.dtype.kind not in "iuf" or not has_image_shape or not values.size:
        raise ValueError(
            f"holds {values.dtype} {values.shape}, not pixels as (height, width, channels)"
        )
    white = 1 if values.dtype.kind == "f" else 65535 if values.dtype == np.uint16 else 255
    return _to_eight_bits(values[..., 0] if values.shape[2:] == (1,) else values, white)


def _to_eight_bits(values: np.ndarray, white: int) -> Image.Image:
    if not ((values >= 0) & (values <= white)).all():
        raise ValueError(f"has values outside 0-{white}")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def letterbox_image(item: Path | np.ndarray, side: int) -> np.ndarray:
    """The whole image centred on a white square, as uint8 (side, side, 3)."""
    if isinstance(item, np.ndarray) and (item.shape, item.dtype) == ((side, side, 3), np.uint8):
        return item
    image = open_image(item)
    # ImageOps.pad would round the short side of a thin image down to zero.
    width, height = (max(1, round(edge * side / max(image.size))) for edge in image.size)
    square = Image.new("RGB", (side, side), "white")
    scaled = image.resize((width, height), Image.Resampling.LANCZOS)
    square.paste(scaled, ((side - width) // 2, (side - height) // 2))
    return np.asarray(square)


def read_pixels(item: Path | np.ndarray, side: int) -> np.ndarray:
    """Values in 0-1 as (channels, side, side), with one channel for a grey image."""
    channels = letterbox_image(item, side).transpose(2, 0, 1)
    is_grey = (channels[1:] == channels[0]).all()
    return channels[: 1 if is_grey else 3].astype(np.float32) / 255
