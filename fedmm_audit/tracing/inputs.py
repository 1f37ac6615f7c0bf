"""A module, the way it is called, and the dictionary of tensors that it is called on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedmm_audit.data.records import Schema

Tensors = dict[str, Tensor]

EXAMPLE_COUNT = 8


@dataclass(frozen=True)
class ModelDefinition:
    module: nn.Module
    name: str
    """Identifies it in messages."""
    bind_inputs: Callable[[Tensors], tuple[tuple, dict[str, Any]]] = lambda inputs: ((inputs,), {})
    """From each modality's values, and its lengths under `NAME_length`, to the module's `args` and
    `kwargs`. It may preprocess them with torch operations."""
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    """From logits and targets to each record's loss, in place of the task's."""
    max_example_steps: int | None = None
    """Shortens the example records that the module is checked and traced on."""
    has_fixed_structure: bool = False
    """Whether equal settings give modules that differ only in their trainable weights."""


def bind_token_ids(definition: ModelDefinition, schema: Schema) -> ModelDefinition:
    """Gives the module its tokenizer's ids in place of the stored tokens."""
    modalities = [modality for modality in schema.modalities if modality.padding_id]

    def bind_inputs(inputs: Tensors) -> tuple[tuple, dict[str, Any]]:
        token_ids = {m.name: m.swap_padding(inputs[m.name]) for m in modalities}
        return definition.bind_inputs(inputs | token_ids)

    return replace(definition, bind_inputs=bind_inputs)


def extract_logits(output: Any) -> Any:
    """From a tensor, a mapping or object with `logits`, or else the first item."""
    if isinstance(output, Mapping) and output:
        return extract_logits(output.get("logits", next(iter(output.values()))))
    if hasattr(output, "logits"):
        return output.logits
    return extract_logits(output[0]) if isinstance(output, tuple | list) and output else output


def generate_examples(
    schema: Schema, seed: int, count: int = EXAMPLE_COUNT
) -> tuple[Tensors, Tensors]:
    """Random values, and full lengths."""
    generator, values, lengths = torch.Generator().manual_seed(seed), {}, {}
    for modality in schema.modalities:
        tensor = torch.rand(count, *modality.shape, generator=generator)
        if modality.form == "tokens":
            tensor = 1 + (tensor * (len(modality.vocabulary) - 1)).long()
        values[modality.name] = tensor
        step_count = modality.shape[0] if modality.has_steps else 1
        lengths[modality.name] = torch.full((count,), step_count)
    return values, lengths


def shorten_examples(
    values: Tensors, lengths: Tensors, name: str, new_lengths: Tensor
) -> tuple[Tensors, Tensors]:
    """With zeros past `new_lengths` in the modality `name`."""
    shortened = values[name].clone()
    for record, length, full in zip(shortened, new_lengths, lengths[name], strict=True):
        record[length if length < full else len(record) :] = 0
    return values | {name: shortened}, lengths | {name: new_lengths}
