"""Pretrained `transformers` models. Their hash needs only files, so they load on first use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedmm_audit.cache import compute_digest, file_digest
from fedmm_audit.errors import InputError

SHORT_NAMES = {
    "mobilenet_v2": "google/mobilenet_v2_1.0_224",
    "mobilevit": "apple/mobilevit-small",
    "mobilebert": "google/mobilebert-uncased",
    "distilbert": "distilbert/distilbert-base-uncased",
}
SAFETENSORS = "model*.safetensors"
# In order of preference. Older models, MobileBERT among them, may have only the second.
_WEIGHTS = (SAFETENSORS, "pytorch_model*.bin")
_OTHER_FILES = ("*.json", "*.txt", "*.model")
LOCAL_DATA_ONLY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


@cache
def _download_model(name: str, weight_patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = SHORT_NAMES.get(name, name).partition("@")
    for weights in [[pattern] for pattern in weight_patterns] or [[]]:
        directory = Path(
            snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=[*weights, *_OTHER_FILES],
                ignore_patterns="*/*",
            )
        )
        if _list_files(directory, weights):
            break
    return directory


def _list_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    return [file for pattern in patterns for file in directory.glob(pattern)]


class ModelFiles:
    """A model by short name, hub name (with an optional `@revision`) or directory. With no
    `weight_patterns`, only its configuration and preprocessors."""

    def __init__(
        self, name: str, setting: str, weight_patterns: tuple[str, ...] = _WEIGHTS
    ) -> None:
        self.error_prefix = f"{setting}={name}"
        self.directory = Path(name).expanduser()
        if name in SHORT_NAMES or not self.directory.is_dir():
            short_names = ", ".join(SHORT_NAMES)
            with self.wrap_errors(
                f"is no folder, and did not download (short names: {short_names})"
            ):
                self.directory = _download_model(name, weight_patterns)
        weights = [pattern for pattern in weight_patterns if any(self.directory.glob(pattern))]
        if weight_patterns and not weights:
            expected = " or ".join(weight_patterns).replace("*", "")
            raise InputError(f"{self.error_prefix} has no {expected}.")
        self.files = sorted(_list_files(self.directory, [*weights[:1], *_OTHER_FILES]))

    @cached_property
    def digest(self) -> str:
        return compute_digest([(file.name, file_digest(file)) for file in self.files])

    def load_network(self, model_class: Any, **options: Any) -> tuple[Any, list[str]]:
        """The frozen network, and the names of its weights that were drawn at random."""
        with self.wrap_errors("cannot be loaded"), _quiet_transformers():
            network, report = model_class.from_pretrained(
                self.directory,
                weights_only=True,
                dtype="float32",
                output_loading_info=True,
                **LOCAL_DATA_ONLY | options,
            )
        missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        return network.eval().requires_grad_(False), sorted(missing)

    def check_missing_weights(self, missing: list[str], optional: tuple[str, ...]) -> None:
        if required_keys := [key for key in missing if not any(part in key for part in optional)]:
            raise InputError(
                f"{self.error_prefix} lacks {len(required_keys)} weights, "
                f"such as {required_keys[0]}."
            )

    @cached_property
    def image_processor(self) -> Any:
        from transformers import AutoImageProcessor

        with _quiet_transformers():
            return AutoImageProcessor.from_pretrained(self.directory, **LOCAL_DATA_ONLY)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with self.wrap_errors("has no usable tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(self.directory, **LOCAL_DATA_ONLY)
        # Without its files a tokenizer still loads, and maps every word to the unknown token.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(
                f"{self.error_prefix} cannot read text: its tokenizer's files are missing"
            )
        return tokenizer

    @contextmanager
    def wrap_errors(self, failure: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The hub and the models raise errors of every type.
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{self.error_prefix} {failure}: {cause}") from error


class FrozenModel(ModelFiles):
    """Items are processed with batch size 1, so that no feature depends on other items."""

    def embed_images(self, images: Sequence[Image.Image]) -> np.ndarray:
        """One pooled vector per image."""
        network, pooler_is_trained = self._network
        with self.wrap_errors("cannot read images"):
            inputs = self.image_processor(list(images), return_tensors="pt")
            output = getattr(network, "vision_model", network)(**inputs)
        if pooler_is_trained and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1).numpy()
        states = output.last_hidden_state
        return states.mean((2, 3) if states.ndim == 4 else 1).numpy()

    def embed_text(self, text: str, max_tokens: int) -> np.ndarray:
        """The last hidden state of each token, special ones included."""
        network, _ = self._network
        with self.wrap_errors("cannot read text"):
            limit = min(max_tokens, self.tokenizer.model_max_length)
            tokens = self.tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")
            if network.config.is_encoder_decoder:
                network = network.get_encoder()
            output = getattr(network, "text_model", network)(input_ids=tokens["input_ids"])
        return output.last_hidden_state[0, :max_tokens].numpy()

    @cached_property
    def _network(self) -> tuple[Any, bool]:
        from transformers import AutoModel

        # Classifiers often lack just the pooler's weights.
        network, missing = self.load_network(AutoModel)
        self.check_missing_weights(missing, optional=("pooler",))
        return network, not missing


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide the progress bar and the list of unused head weights while a model loads."""
    from transformers.utils import logging

    verbosity, progress_bar_enabled = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if progress_bar_enabled:
            logging.enable_progress_bar()
