"""A `transformers` model with a new head, and optionally LoRA adapters from `peft`."""

import warnings
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from fedmm_audit.config.training import LoraSettings
from fedmm_audit.data.fine_tuning import PretrainedModel
from fedmm_audit.data.records import Schema
from fedmm_audit.errors import InputError
from fedmm_audit.tracing.inputs import ModelDefinition, Tensors

_EXAMPLE_TOKENS = 8
_QUERY_AND_VALUE_NAMES = ("q_lin", "v_lin", "q_proj", "v_proj", "query", "value")


def define_pretrained(schema: Schema, name: str, lora: LoraSettings | None) -> ModelDefinition:
    source = PretrainedModel(name)
    source.check_modalities({modality.name: modality.medium for modality in schema.modalities})
    (modality,) = schema.modalities
    revision = tuple((file, file.stat().st_mtime_ns) for file in source.files)
    template, new_layers = _load_template(name, len(schema.classes), revision)
    network = _copy_on_write(template)
    for layer in (x for path in new_layers for x in network.get_submodule(path).modules()):
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    if modality.medium == "image":
        scale, offset = map(torch.tensor, source.normalization)
        bind_inputs = partial(_bind_pixels, modality.name, scale, offset)
        example_steps = None
    else:
        if not modality.tokenizer:
            raise InputError(f"{source.error_prefix} needs its tokenizer's ids as {modality.name}.")
        if len(modality.vocabulary) > (row_count := len(network.get_input_embeddings().weight)):
            raise InputError(
                f"{source.error_prefix} has {row_count:,} embeddings for its tokenizer's "
                f"{len(modality.vocabulary):,} tokens."
            )
        # A decoder classifies its last token before the padding.
        network.config.pad_token_id = modality.padding_id
        network.config.use_cache = False
        bind_inputs = partial(_bind_tokens, modality.name)
        example_steps = _EXAMPLE_TOKENS
    if lora:
        network = _add_adapters(network, lora, new_layers, source)
    return ModelDefinition(network, name, bind_inputs, max_example_steps=example_steps)


@lru_cache(maxsize=1)
def _load_template(name: str, class_count: int, revision: object) -> tuple[nn.Module, list[str]]:
    """The process's one copy of the weights, and the layers that are not pretrained. `revision`
    is only part of the cache key."""
    from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification

    source = PretrainedModel(name)
    is_text = source.medium == "text"
    # Loading draws random numbers, and a seed's weights must not depend on an earlier job.
    with torch.random.fork_rng(devices=[]):
        network, missing = source.load_network(
            AutoModelForSequenceClassification if is_text else AutoModelForImageClassification,
            num_labels=class_count,
            ignore_mismatched_sizes=True,
            use_safetensors=True,
        )
    backbone = network.base_model
    head = [
        path
        for path, layer in network.named_children()
        if layer is not backbone and list(layer.parameters())
    ]
    missing = [key for key in missing if key.partition(".")[0] not in head]
    source.check_missing_weights(missing, optional=("pooler",))
    for parameter in network.parameters():
        # Copy-on-write needs storage from torch's allocator, not a memory-mapped file.
        parameter.data = parameter.data.clone()
    return network, head + sorted({key.rpartition(".")[0] for key in missing})


def _copy_on_write(template: nn.Module) -> Any:
    """A copy whose parameters share their storage with `template` until either is written."""
    parameters = {id(p): nn.Parameter(torch._lazy_clone(p.detach())) for p in template.parameters()}
    return deepcopy(template, parameters)


def _add_adapters(
    network: Any, settings: LoraSettings, new_layers: list[str], source: PretrainedModel
) -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS

    paths = [path for path, _ in network.named_modules()]
    targets = list(settings.target_modules)
    names = sorted({p.rpartition(".")[2] for p, x in network.named_modules() if _has_matrix(x)})
    choices = f"Set model.lora.target_modules to some of {', '.join(names)}."
    # peft reports a name that matches nothing only if no other name matches.
    for target in targets:
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            raise InputError(f"{source.error_prefix} has no module {target!r}. {choices}")
    if not targets and network.config.model_type not in DEFAULT_TARGETS:
        targets = [name for name in names if name in _QUERY_AND_VALUE_NAMES]
        if not targets:
            raise InputError(f"{source.error_prefix} has no default modules for LoRA. {choices}")
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=targets or None,
        modules_to_save=new_layers,
    )
    with source.wrap_errors("does not accept model.lora"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2's layers.
        return get_peft_model(network, config)


def _has_matrix(layer: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in layer.parameters(recurse=False))


def _bind_tokens(name: str, inputs: Tensors) -> tuple[tuple, Tensors]:
    token_ids = inputs[name]
    # Attention over no token is undefined, so a missing text is one padding token.
    lengths = inputs[f"{name}_length"].clamp(min=1)
    mask = torch.arange(token_ids.shape[1], device=token_ids.device) < lengths[:, None]
    return (), {"input_ids": token_ids, "attention_mask": mask.long()}


def _bind_pixels(
    name: str, scale: torch.Tensor, offset: torch.Tensor, inputs: Tensors
) -> tuple[tuple, Tensors]:
    pixels = inputs[name]
    return (), {"pixel_values": pixels * scale.to(pixels) + offset.to(pixels)}
