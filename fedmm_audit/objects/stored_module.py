"""A user's module as settings that jobs can carry. The original is only ever read."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pickle import PicklingError
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedmm_audit.cache import Cache
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import Schema
from fedmm_audit.errors import InputError
from fedmm_audit.objects.bindings import InputBinding, bind_arguments
from fedmm_audit.objects.items import POSITIONAL, Item
from fedmm_audit.objects.loss import LossFunction, adapt_loss
from fedmm_audit.objects.serialization import StoredObject
from fedmm_audit.tasks.factory import build_task
from fedmm_audit.tracing.inputs import ModelDefinition, extract_logits

_MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class ModuleCall:
    module: nn.Module
    bindings: list[InputBinding] | None
    """None on data that are named in the settings."""
    loss_function: LossFunction | None
    output_shape: tuple[int, ...] | None
    """Of one record. None if `bindings` is."""


class StoredModelSettings(ModelSettings):
    digest: str
    """Covers the module, its loss and its bindings, and is part of every job's key."""
    stored: Any = Field(exclude=True, repr=False)

    def define_model(self, schema: Schema) -> ModelDefinition:
        call: ModuleCall = self.stored.load_copy()
        module, function, names = call.module.float(), call.loss_function, schema.modalities
        bindings = call.bindings or [
            InputBinding(m.name if len(names) > 1 else POSITIONAL, m.name) for m in names
        ]
        if isinstance(function, nn.BCELoss):
            # Tasks decode logits, and this module returns probabilities.
            module.register_forward_hook(_convert_to_logits)
            function = nn.BCEWithLogitsLoss(function.weight, reduction=function.reduction)
        output_shape = (len(schema.classes),) if call.output_shape is None else call.output_shape
        loss = None if function is None else adapt_loss(function, build_task(schema), output_shape)
        bind_inputs = partial(bind_arguments, bindings)
        return ModelDefinition(module, type(module).__name__, bind_inputs, loss)


def store_module(call: ModuleCall, cache: Cache) -> Callable[[ModelSettings], ModelSettings]:
    """Return a function that attaches the stored module to a variant's model settings."""
    try:
        stored = StoredObject.from_object(call, cache)
    except (TypeError, AttributeError, RecursionError, PicklingError) as error:
        raise InputError(_explain_pickling_error(error)) from error
    return lambda settings: StoredModelSettings(
        **dict(settings), digest=stored.digest, stored=stored
    )


def probe_output_shape(module: nn.Module, item: Item) -> tuple[int, ...]:
    """One record's output shape, from a copy of `module`, since a pass may write to it."""
    arguments = {key: torch.tensor(np.stack([array] * 2)) for key, array in item.inputs.items()}
    arguments = {k: v.float() if v.is_floating_point() else v for k, v in arguments.items()}
    # `deepcopy` refuses tensors that were computed from parameters, as by `weight_norm`.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    detached = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    try:
        copy = deepcopy(module, detached).cpu().float()
    except (TypeError, PicklingError) as error:
        raise InputError(_explain_pickling_error(error)) from error
    copy.eval()
    call = f"model({', '.join(f'{key}=...' if key else 'tensor' for key in arguments)})"
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            is_positional = POSITIONAL in arguments
            output = copy(arguments[POSITIONAL]) if is_positional else copy(**arguments)
    except Exception as error:
        raise InputError(f"{call} fails on a batch of {item.location}: {error!r}") from error
    logits = extract_logits(output)
    if not (isinstance(logits, Tensor) and logits.dim() in (1, 2) and len(logits) == 2):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"{call} must return a row of logits for each of 2 records, not {found}.")
    return tuple(logits.shape[1:])


def _convert_to_logits(module: nn.Module, arguments: tuple, output: Any) -> Tensor:
    return extract_logits(output).logit(_MIN_PROBABILITY)


def _explain_pickling_error(error: Exception) -> str:
    return (
        f"model and loss_function are sent to worker processes, but cannot be pickled: {error}. "
        "Remove that object from their attributes, and from the globals that their code reads."
    )
