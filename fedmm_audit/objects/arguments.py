"""The objects that `audit` and `audit_update` take, converted to a corpus and a stored module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fedmm_audit.cache import Cache
from fedmm_audit.config.training import PYTHON_MODULE
from fedmm_audit.config.variants import Variant
from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.splits import DECOY_SPLIT
from fedmm_audit.errors import InputError
from fedmm_audit.objects.bindings import ATTENTION_MASK, TOKEN_TYPE_IDS
from fedmm_audit.objects.items import Item, read_items
from fedmm_audit.objects.labels import assign_labels
from fedmm_audit.objects.modalities import EncodedInput, encode_values, infer_media
from fedmm_audit.objects.serialization import store_tensors
from fedmm_audit.objects.stored_module import ModuleCall, probe_output_shape, store_module
from fedmm_audit.objects.token_ids import encode_token_ids
from fedmm_audit.streams import derive_rng
from fedmm_audit.weight_files import match_weights

_MIN_AUX_RECORDS = 6


@dataclass(frozen=True)
class PythonObjects:
    model: nn.Module | None
    clients: dict[str, Any] | None
    """Each client's dataset by its name in messages. None if the settings name the data."""
    test_dataset: Any
    aux_dataset: Any
    loss_function: Callable | None
    tokenizer: Any
    modalities: Mapping[str, str] | None

    def __post_init__(self) -> None:
        if self.model is not None and not isinstance(self.model, nn.Module):
            raise InputError(f"model must be an nn.Module instance, not {self.model!r:.60}.")
        if isinstance(self.loss_function, type):
            raise InputError(f"loss_function must be an instance: {self.loss_function.__name__}().")

    def convert(self, variants: list[Variant], cache: Cache) -> tuple[list[Variant], Corpus | None]:
        """Return `variants` with the module attached, and the datasets' records."""
        corpus = bindings = output_shape = None
        if self.clients is not None:
            items, corpus = self._read_datasets(self.clients)
            inputs = self._encode_inputs(items, np.flatnonzero(np.array(corpus.splits) == "aux"))
            bindings = [binding for encoded in inputs.values() for binding in encoded.bindings]
            corpus = replace(
                corpus,
                sources={name: encoded.source for name, encoded in inputs.items()},
                cautions=tuple(text for encoded in inputs.values() for text in encoded.cautions),
            )
            output_shape = None if self.model is None else probe_output_shape(self.model, items[0])
            width = None if output_shape is None else prod(output_shape)
            corpus = assign_labels(corpus, items, width, self.loss_function)
        if self.model is None:
            return variants, corpus
        call = ModuleCall(self.model, bindings, self.loss_function, output_shape)
        attach_module = store_module(call, cache)
        return [
            replace(v, setup=v.setup.model_copy(update={"model": attach_module(v.setup.model)}))
            if v.setup.model.architecture == PYTHON_MODULE
            else v
            for v in variants
        ], corpus

    def store_weights(self, weights: Any, name: str, cache: Cache) -> Path:
        """A file with `weights`, which are a state_dict, a list of arrays, or already a path."""
        if isinstance(weights, str | Path):
            return Path(weights)
        assert self.model is not None
        expected = self.model.state_dict(keep_vars=True)
        trained = [key for key, value in self.model.named_parameters() if value.requires_grad]
        matched = match_weights(weights, expected, trained, f"`{name}`")
        return store_tensors(matched, cache, f"{name}.pt")

    def _read_datasets(self, clients: dict[str, Any]) -> tuple[list[Item], Corpus]:
        """The items, and a corpus with only their splits and owners."""
        by_client = {name: read_items(dataset, name) for name, dataset in clients.items()}
        rows = [(item, "train", name) for name, items in by_client.items() for item in items]
        if self.test_dataset is not None:
            rows += [(item, "test", "") for item in read_items(self.test_dataset, "test_dataset")]
        if self.aux_dataset is not None:
            client_size = int(np.median([len(items) for items in by_client.values()] or [1]))
            rows += _split_aux(read_items(self.aux_dataset, "aux_dataset"), client_size)
        items, splits, owners = map(list, zip(*rows, strict=True))
        locations = [item.location for item in items]
        return items, Corpus({}, [], (), clients=owners, splits=splits, locations=locations)

    def _encode_inputs(self, items: list[Item], aux: np.ndarray) -> dict[str, EncodedInput]:
        first = items[0]
        if other := next((x for x in items if x.inputs.keys() != first.inputs.keys()), None):
            raise InputError(
                f"{other.location} has the inputs {list(other.inputs)}, but {first.location} has "
                f"{list(first.inputs)}."
            )
        mask_keys = [key for key in (ATTENTION_MASK, TOKEN_TYPE_IDS) if key in first.inputs]
        arrays = {key: array for key, array in first.inputs.items() if key not in mask_keys}
        media = infer_media(arrays, self.modalities or {})
        text_keys = [key for key, medium in media.items() if medium == "text"]
        if not text_keys and (mask_keys or self.tokenizer is not None):
            raise InputError(f"{[*mask_keys, 'tokenizer'][0]} needs an input of integer token ids.")
        datasets = [*(self.clients or {}).values(), self.test_dataset, self.aux_dataset]
        inputs = {}
        for key, medium in media.items():
            name = medium if list(media.values()).count(medium) == 1 else f"{medium}_{key}"
            if medium != "text":
                inputs[name] = encode_values(key, name, medium, items, aux, datasets)
                continue
            is_masked = key == ("input_ids" if "input_ids" in text_keys else text_keys[0])
            inputs[name] = encode_token_ids(
                key, name, items, mask_keys * is_masked, self.tokenizer, self.model
            )
        return inputs


def _split_aux(items: Sequence[Item], client_size: int) -> list[tuple[Item, str, str]]:
    """A random third are decoys. The others form auxiliary clients of `client_size` records."""
    if len(items) < _MIN_AUX_RECORDS:
        raise InputError(f"aux_dataset needs at least {_MIN_AUX_RECORDS} items, not {len(items)}.")
    shuffled = [items[index] for index in derive_rng(0, "aux decoys").permutation(len(items))]
    decoy_count = len(items) // 3
    public_count = len(items) - decoy_count
    client_count = max(1, round(public_count / client_size))
    public = [
        (item, "aux", f"aux {index % client_count}")
        for index, item in enumerate(shuffled[:public_count])
    ]
    return public + [(item, DECOY_SPLIT, "") for item in shuffled[public_count:]]
