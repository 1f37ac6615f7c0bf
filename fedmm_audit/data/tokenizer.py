"""Text as the token ids of a `transformers` tokenizer."""

import json
from typing import Any

import numpy as np

from fedmm_audit.data.records import Modality, TokenizerSpec
from fedmm_audit.errors import InputError


def build_token_modality(name: str, tokenizer: Any, max_tokens: int) -> Modality:
    """Records of this modality hold `modality.swap_padding(token_ids)`, then zeros."""
    special_ids = sorted(set(tokenizer.all_special_ids))
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, *special_ids)
    padding_id = next((token_id for token_id in candidates if token_id is not None), None)
    if padding_id is None:
        raise InputError("The tokenizer has no special token to pad with. Set its pad_token.")
    ids_by_token = tokenizer.get_vocab()
    vocabulary = [""] * (1 + max(ids_by_token.values()))
    for token, token_id in ids_by_token.items():
        vocabulary[token_id] = token
    vocabulary[0], vocabulary[padding_id] = vocabulary[padding_id], vocabulary[0]
    decoder = tokenizer.backend_tokenizer.decoder if tokenizer.is_fast else None
    decoder_json = decoder.__getstate__().decode() if decoder else ""
    spec = TokenizerSpec(padding_id, tuple(special_ids), decoder_json)
    return Modality(name, "text", "tokens", (max_tokens,), tuple(vocabulary), tokenizer=spec)


def decode_tokens(modality: Modality, tokens: np.ndarray) -> str:
    """Stored tokens as text, with subwords joined by the tokenizer's decoder."""
    pieces = [modality.vocabulary[token] for token in tokens]
    if not (modality.tokenizer and modality.tokenizer.decoder_json):
        return " ".join(pieces)
    from tokenizers import Tokenizer

    # A decoder is deserialized only as part of a tokenizer.
    empty_model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    config = {"model": empty_model, "decoder": json.loads(modality.tokenizer.decoder_json)}
    return Tokenizer.from_str(json.dumps(config)).decoder.decode(pieces).strip()
