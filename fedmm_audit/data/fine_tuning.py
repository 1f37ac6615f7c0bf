"""What `model.pretrained` requires of the data, and how it preprocesses them."""

from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from fedmm_audit.data.images import open_image
from fedmm_audit.data.pretrained import LOCAL_DATA_ONLY, SAFETENSORS, ModelFiles
from fedmm_audit.data.records import Medium
from fedmm_audit.errors import InputError


class PretrainedModel(ModelFiles):
    def __init__(self, name: str) -> None:
        super().__init__(name, "model.pretrained", (SAFETENSORS,))

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with self.wrap_errors("cannot be loaded"):
            return AutoConfig.from_pretrained(self.directory, **LOCAL_DATA_ONLY)

    @cached_property
    def medium(self) -> Medium:
        from transformers.models.auto import modeling_auto

        model_type = self.config.model_type
        if model_type in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
            return "image"
        classifies_text = (
            model_type in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        )
        if classifies_text and not self.config.is_encoder_decoder:
            return "text"
        raise InputError(
            f"{self.error_prefix} is of type {model_type!r}. It must be a text encoder, a text "
            "decoder or an image model for which transformers has a classification head."
        )

    def check_modalities(self, media: dict[str, Medium]) -> None:
        """`media` has each modality's medium."""
        if list(media.values()) == [self.medium]:
            return
        name = next((name for name, medium in media.items() if medium == self.medium), None)
        raise InputError(
            f"{self.error_prefix} reads one {self.medium} modality, but the data have "
            f"{', '.join(media)}.{f' Set data.modalities=[{name}].' * bool(name)}"
        )

    def check_token_count(self, name: str, token_count: int) -> None:
        position_count = getattr(self.config, "max_position_embeddings", 0)
        limit = min(n for n in (position_count, self.tokenizer.model_max_length) if n > 0)
        if token_count > limit:
            raise InputError(
                f"{self.error_prefix} reads at most {limit} tokens, not {token_count}. "
                f"Set data.max_length.{name} to {limit} or less."
            )

    @cached_property
    def normalization(self) -> tuple[np.ndarray, np.ndarray]:
        """The `scale` and `offset` of each channel, from values in 0-1 to the model's input."""
        with self.wrap_errors("cannot read images"):
            black = self._process_image(Image.new("RGB", (48, 64), "black"))
            white = self._process_image(Image.new("RGB", (64, 48), "white"))
        if black.shape != white.shape:
            raise InputError(
                f"{self.error_prefix} has an image processor whose output size varies. Give it a "
                "fixed size or a centre crop in preprocessor_config.json."
            )
        # A processor may pad the edges.
        _, row, column = (size // 2 for size in black.shape)
        return (white - black)[:, row, column, None, None], black[:, row, column, None, None]

    def read_pixels(self, item: Any) -> np.ndarray:
        """The image processor's output without its normalization, so in 0-1."""
        scale, offset = self.normalization
        return ((self._process_image(open_image(item)) - offset) / scale).clip(0, 1)

    def _process_image(self, image: Image.Image) -> np.ndarray:
        if getattr(self.config, "num_channels", 3) == 1:
            image = image.convert("L")
        return self.image_processor(image, return_tensors="np")["pixel_values"][0]
