import numpy as np
import pytest
from PIL import Image

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.prepare import prepare


@pytest.fixture
def messages():
    return []


@pytest.fixture
def prepare_manifest(tmp_path, cache, messages):
    """Prepares a manifest with the given text, in a directory with images `0.png` to `9.png`."""
    rng = np.random.default_rng(0)
    for number in range(10):
        pixels = rng.integers(0, 256, (12 + number, 16, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")

    def write_and_prepare(text, name="manifest.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        options.setdefault("partition", {"clients": 1})
        messages.clear()
        return prepare(DataSettings(name=str(tmp_path / name), **options), cache, messages.append)

    return write_and_prepare


@pytest.fixture
def clip(tmp_path):
    """Three seconds of video, where frame n is grey at 16n, with stereo sound that rises."""
    av = pytest.importorskip("av")
    with av.open(tmp_path / "clip.mkv", "w") as container:
        video = container.add_stream("ffv1", rate=5, width=32, height=16, pix_fmt="bgr0")
        audio = container.add_stream("pcm_s16le", rate=22050, layout="stereo")
        for number in range(15):
            pixels = np.full((16, 32, 3), 16 * number, np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        ramp = np.linspace(0, 8192, 3 * 22050)
        samples = np.column_stack([ramp, 3 * ramp]).astype(np.int16).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(samples, format="s16", layout="stereo")
        frame.sample_rate = 22050
        container.mux([*audio.encode(frame), *audio.encode(), *video.encode()])
    return tmp_path / "clip.mkv"
