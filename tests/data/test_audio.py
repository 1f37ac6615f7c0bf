import numpy as np
import pytest
import soundfile

from fedmm_audit.data.audio import read_audio, read_log_mel
from fedmm_audit.data.signals import standardize_channels

WINDOW_MS = (25, 10)


def write_two_tones(path, rate, channels=1):
    """Half a second at 500 Hz, then half a second at 3 kHz."""
    time = np.arange(rate) / rate
    wave = 0.5 * np.sin(2 * np.pi * np.where(time < 0.5, 500, 3000) * time)
    soundfile.write(path, np.tile(wave[:, None], channels), rate)
    return path


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 16000, 1), ("a.wav", 8000, 1), ("a.flac", 44100, 2)]
)
def test_any_rate_puts_tones_in_the_same_bins(tmp_path, name, rate, channels):
    frames = read_log_mel(write_two_tones(tmp_path / name, rate, channels), WINDOW_MS, 1000)
    assert frames.shape == (98, 80)
    assert frames[:45, 16].min() > 0.8 > -0.8 > frames[55:, 16].max()
    assert frames[55:, 52].min() > 0.8 > -0.8 > frames[:45, 52].max()


def test_features_match_a_direct_computation(tmp_path):
    from transformers import audio_utils

    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 4000)
    soundfile.write(tmp_path / "a.wav", noise, 16000, subtype="DOUBLE")
    frames = np.lib.stride_tricks.sliding_window_view(noise, 400)[::160]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames = frames - 0.97 * np.column_stack([frames[:, 0], frames[:, :-1]])
    power = np.abs(np.fft.rfft(frames * np.hamming(400), 512)) ** 2
    filters = audio_utils.mel_filter_bank(257, 80, 20, 8000, 16000, None, "kaldi", True)
    expected = standardize_channels(np.log(power @ filters))
    assert read_log_mel(tmp_path / "a.wav", WINDOW_MS, 1000) == pytest.approx(expected, abs=1e-3)


def test_the_window_and_the_limit_are_honoured(tmp_path):
    path = write_two_tones(tmp_path / "a.wav", 44100)
    assert read_log_mel(path, (40, 20), 1000).shape == (49, 80)
    assert read_log_mel(path, WINDOW_MS, 30).shape == (30, 80)


def test_a_short_silence_gives_one_frame(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(10), 16000)
    assert read_log_mel(tmp_path / "a.wav", WINDOW_MS, 10).tolist() == [[0] * 80]


def test_a_sound_track_is_mixed_to_mono(clip):
    samples, rate = read_audio(clip, 2)
    assert rate == 22050
    assert np.abs(samples - np.linspace(0, 1 / 3, 2 * rate)).max() < 1e-3


def test_invalid_sound_is_listed_by_row(prepare_manifest, tmp_path):
    write_two_tones(tmp_path / "good.wav", 8000)
    (tmp_path / "junk.wav").write_text("junk")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    with pytest.raises(ValueError, match=r"row 3.*cannot be decoded.*\n.*row 4.*holds no sound"):
        prepare_manifest("label,audio\na,good.wav\na,junk.wav\nb,empty.wav\n")
