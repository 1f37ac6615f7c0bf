"""A pretrained `transformers` CTC model: its alphabet, its features and its head."""

import json
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedmm_audit.cache import compute_digest, file_digest
from fedmm_audit.data.audio import SAMPLE_RATE, read_audio
from fedmm_audit.data.pretrained import LOCAL_DATA_ONLY, FrozenModel, _quiet_transformers
from fedmm_audit.data.transcripts import BLANK, ENGLISH
from fedmm_audit.errors import InputError

_MIN_SAMPLES = SAMPLE_RATE // 40
"""The samples of one frame."""
_WORD_BREAK = "|"


@cache
def speech_model(name: str, layers: int | None = None) -> SpeechModel:
    return SpeechModel(name, layers)


class SpeechModel(FrozenModel):
    def __init__(self, name: str, layers: int | None) -> None:
        super().__init__(name, "model.speech")
        self._layers = layers

    @cached_property
    def cache_parameters(self) -> str:
        """A hash of the weights, layer count and code that determine a clip's arrays."""
        return compute_digest(self.digest, self._layers, file_digest(Path(__file__)))

    @cached_property
    def alphabet(self) -> tuple[str, ...]:
        """The blank comes first. It is never taken from transcripts, which are private."""
        return tuple(self._symbols) or ENGLISH

    def read_waveform(self, path: Path, max_seconds: float) -> np.ndarray:
        """Read `path` as normalized model input of shape (samples, 1)."""
        from scipy.signal import resample_poly

        samples, rate = read_audio(path, max_seconds + 1)
        if len(samples) > max_seconds * rate:
            raise ValueError(f"is longer than {max_seconds:g} s; data.max_length sets the limit")
        samples = resample_poly(samples, SAMPLE_RATE, rate).astype(np.float32)
        samples = np.pad(samples, (0, max(0, _MIN_SAMPLES - len(samples))))
        with self.wrap_errors("does not read 16 kHz waveforms"):
            return self._extractor(samples, sampling_rate=SAMPLE_RATE).input_values[0][:, None]

    def extract_features(self, path: Path, max_seconds: float) -> np.ndarray:
        """Compute the head's input, as (frames, width)."""
        import torch

        waveform = torch.from_numpy(self.read_waveform(path, max_seconds))
        return self.encoder(waveform.T).last_hidden_state[0].numpy()

    @property
    def encoder(self) -> Any:
        return self._network[0].base_model

    @property
    def width(self) -> int:
        return self._network[0].lm_head.in_features

    def head(self) -> tuple[Any, Any]:
        """The pretrained weight and bias of each symbol of the alphabet."""
        network, is_trained = self._network
        if not (is_trained and self._symbols):
            raise InputError(
                f"{self.error_prefix} has no CTC head with a vocab.json. "
                "Set model.speech.head=fresh."
            )
        rows = list(self._symbols.values())
        return network.lm_head.weight[rows], network.lm_head.bias[rows]

    @cached_property
    def _symbols(self) -> dict[str, int]:
        """The head's row for each symbol, without special tokens. Empty with no vocabulary."""
        if not (file := self.directory / "vocab.json").exists():
            return {}
        with self.wrap_errors("has no vocabulary of single characters"):
            blank = json.loads((self.directory / "config.json").read_bytes())["pad_token_id"]
            rows = sorted((int(row), token) for token, row in json.loads(file.read_bytes()).items())
            symbols = {
                " " if token == _WORD_BREAK else token.lower(): row
                for row, token in rows
                if len(token) == 1 and row != blank
            }
            if " " not in symbols:
                raise ValueError(f"it lacks the word break {_WORD_BREAK!r}")
        return {BLANK: blank} | symbols

    @cached_property
    def _network(self) -> tuple[Any, bool]:
        """The network, and whether its head is trained."""
        from torch.nn.utils import parametrize
        from transformers import AutoModelForCTC

        network, missing = self.load_network(AutoModelForCTC)
        self.check_missing_weights(missing, optional=("lm_head", "masked_spec_embed"))
        if self._layers:
            stack = network.base_model.encoder
            if self._layers > len(stack.layers):
                raise InputError(f"{self.error_prefix} has only {len(stack.layers)} layers.")
            stack.layers = stack.layers[: self._layers]
        for module in [
            submodule for submodule in network.modules() if parametrize.is_parametrized(submodule)
        ]:
            # Otherwise its normalized weight is recomputed for every clip.
            parametrize.remove_parametrizations(module, "weight")
        return network, not any("lm_head" in key for key in missing)

    @cached_property
    def _extractor(self) -> Any:
        from transformers import AutoFeatureExtractor

        with _quiet_transformers():
            return AutoFeatureExtractor.from_pretrained(self.directory, **LOCAL_DATA_ONLY)
