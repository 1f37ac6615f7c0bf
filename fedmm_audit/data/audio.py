"""Audio decoding and standardized log-mel features."""

from functools import cache
from math import ceil
from pathlib import Path

import numpy as np

from fedmm_audit.data.signals import standardize_channels
from fedmm_audit.data.video import open_container

SAMPLE_RATE = 16_000
MEL_BINS = 80
MAX_SAMPLE_RATE = 768_000


def read_audio(path: Path, max_seconds: float) -> tuple[np.ndarray, int]:
    """Decode up to `max_seconds` of an audio file or track, as mono samples and their rate."""
    import soundfile

    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as audio_file:
            rate = audio_file.samplerate
            samples = audio_file.read(ceil(max_seconds * rate), always_2d=True).mean(axis=1)
    except soundfile.LibsndfileError as error:
        if path.suffix.lower() in (".wav", ".flac"):
            raise ValueError(f"cannot be decoded: {error.error_string}") from None
        samples, rate = _read_track(path, max_seconds)
    if not len(samples):
        raise ValueError("holds no sound")
    if rate > MAX_SAMPLE_RATE:
        raise ValueError(f"has a sample rate above {MAX_SAMPLE_RATE:,} Hz")
    if not np.isfinite(samples).all():
        raise ValueError("has a NaN or infinite sample")
    return samples, rate


def _read_track(path: Path, max_seconds: float) -> tuple[np.ndarray, int]:
    with open_container(path) as container:
        import av

        if not container.streams.audio:
            raise ValueError("has no sound track")
        resampler = av.AudioResampler(format="fltp")
        samples: list[np.ndarray] = [np.empty(0)]
        rate, seconds = SAMPLE_RATE, 0.0
        for frame in container.decode(audio=0):
            samples += [part.to_ndarray().mean(axis=0) for part in resampler.resample(frame)]
            rate = frame.sample_rate
            seconds += frame.samples / rate
            if seconds >= max_seconds:
                break
    return np.concatenate(samples)[: ceil(max_seconds * rate)], rate


def compute_span_seconds(window_ms: tuple[int, int], frames: int) -> float:
    length, hop = window_ms
    return (length + (frames - 1) * hop) / 1000


def read_log_mel(path: Path, window_ms: tuple[int, int], max_frames: int) -> np.ndarray:
    """Kaldi's filter bank with a Hamming window, as (frames, 80)."""
    from scipy.signal import resample_poly
    from transformers.audio_utils import spectrogram

    samples, rate = read_audio(path, compute_span_seconds(window_ms, max_frames))
    samples = resample_poly(samples, SAMPLE_RATE, rate)
    length, hop = (SAMPLE_RATE * ms // 1000 for ms in window_ms)
    fft_length = 1 << (length - 1).bit_length()
    log_mel = spectrogram(
        np.pad(samples, (0, max(0, length - len(samples)))),
        np.hamming(length),
        frame_length=length,
        hop_length=hop,
        fft_length=fft_length,
        power=2.0,
        center=False,
        preemphasis=0.97,
        mel_filters=_build_mel_filters(fft_length),
        mel_floor=float(np.finfo(np.float32).eps),
        log_mel="log",
        remove_dc_offset=True,
    )
    return standardize_channels(log_mel.T[:max_frames])


@cache
def _build_mel_filters(fft_length: int) -> np.ndarray:
    from transformers.audio_utils import mel_filter_bank

    return mel_filter_bank(
        num_frequency_bins=fft_length // 2 + 1,
        num_mel_filters=MEL_BINS,
        min_frequency=20,
        max_frequency=SAMPLE_RATE // 2,
        sampling_rate=SAMPLE_RATE,
        mel_scale="kaldi",
        triangularize_in_mel_space=True,
    )
