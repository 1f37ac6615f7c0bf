"""Encoding an input that holds token ids."""

from typing import Any

import numpy as np
from torch import nn

from fedmm_audit.data.corpus import Source
from fedmm_audit.data.records import Modality, TokenizerSpec
from fedmm_audit.data.tokenizer import build_token_modality
from fedmm_audit.errors import InputError
from fedmm_audit.objects.bindings import ATTENTION_MASK, TOKEN_TYPE_IDS, InputBinding
from fedmm_audit.objects.items import Item, describe_key
from fedmm_audit.objects.modalities import EncodedInput


def encode_token_ids(
    key: str,
    name: str,
    items: list[Item],
    mask_keys: list[str],
    tokenizer: Any,
    module: nn.Module | None,
) -> EncodedInput:
    """`mask_keys` are the inputs that follow from this one's lengths, and are not stored."""
    arrays = [item.inputs[key] for item in items]
    for array, item in zip(arrays, items, strict=True):
        if array.ndim > 1 or array.dtype.kind not in "iu" or array.min() < 0:
            raise InputError(
                f"{item.location}: {describe_key(key)} must be a 1-D tensor of token ids from 0, "
                f"not {array.dtype} of shape {array.shape}."
            )
    max_tokens = max(array.size for array in arrays)
    max_id = int(max(array.max() for array in arrays))
    if tokenizer is None:
        modality = _build_numbered_modality(name, max_tokens, max_id, module)
    elif hasattr(tokenizer, "all_special_ids"):
        modality = build_token_modality(name, tokenizer, max_tokens)
    else:
        raise InputError(f"tokenizer must be from transformers, not {type(tokenizer).__name__}.")
    if max_id >= len(modality.vocabulary):
        raise InputError(
            f"The token ids in {describe_key(key)} exceed the tokenizer's "
            f"{len(modality.vocabulary):,} tokens."
        )
    stored = [
        _strip_padding(modality.swap_padding(array.reshape(-1).astype(np.int64)), item, mask_keys)
        for array, item in zip(arrays, items, strict=True)
    ]
    binding = InputBinding(key, name, shape=None if arrays[0].ndim else ())
    masks = [InputBinding(mask_key, name) for mask_key in mask_keys]
    return EncodedInput(Source("text", stored, encoded_as=modality), [binding, *masks])


def _build_numbered_modality(
    name: str, max_tokens: int, max_id: int, module: nn.Module | None
) -> Modality:
    """Without a tokenizer, the smallest embedding table that holds every id is the vocabulary."""
    tables = [
        layer
        for layer in (module.modules() if module is not None else ())
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.num_embeddings > max_id
    ]
    if hasattr(getattr(module, "config", None), "vocab_size"):  # Not a table of positions.
        tables = [module.get_input_embeddings()]  # type: ignore[union-attr, operator]
    table = min(tables, key=lambda layer: layer.num_embeddings, default=None)
    padding_id = getattr(table, "padding_idx", None) or 0
    vocabulary = list(map(str, range(getattr(table, "num_embeddings", max_id + 1))))
    vocabulary[0], vocabulary[padding_id] = vocabulary[padding_id], vocabulary[0]
    spec = TokenizerSpec(padding_id, (padding_id,), "")
    return Modality(name, "text", "tokens", (max_tokens,), tuple(vocabulary), tokenizer=spec)


def _strip_padding(tokens: np.ndarray, item: Item, mask_keys: list[str]) -> np.ndarray:
    if TOKEN_TYPE_IDS in mask_keys and item.inputs[TOKEN_TYPE_IDS].any():
        raise InputError(
            f"{item.location}: {TOKEN_TYPE_IDS} must be all 0. Tokenize a pair as one text."
        )
    if ATTENTION_MASK not in mask_keys:
        return tokens[: max(1, len(np.trim_zeros(tokens, "b")))]
    mask = item.inputs[ATTENTION_MASK] != 0
    if mask.shape != tokens.shape or not (mask.any() and mask[: mask.sum()].all()):
        raise InputError(
            f"{item.location}: {ATTENTION_MASK} must have a 1 for each token, and then a 0 for "
            'each padding position. Tokenize with padding_side="right".'
        )
    return tokens[mask]
