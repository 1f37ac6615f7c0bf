"""Dropout calls whose masks the caller draws, or searches for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedmm_audit.layout import Layout
from fedmm_audit.tracing.graph import ModelGraph, Operation
from fedmm_audit.tracing.operations import CONVOLUTION_FUNCTIONS, compute_dropout_rate, parse_affine
from fedmm_audit.tracing.tracer import get_function_name


@dataclass(frozen=True)
class DropoutSite:
    rate: float
    shape: tuple[int, ...]
    """Of one record's mask, with the channels last."""
    channels_first: bool
    bias: str | None
    """That of the layer whose output units it drops, if there is one."""


@dataclass(frozen=True)
class DropoutSites:
    sites: dict[str, DropoutSite]
    """By `name_site` of the call's index among the module's dropout calls."""

    @cached_property
    def layout(self) -> Layout:
        return Layout({name: site.shape for name, site in self.sites.items()})

    @cached_property
    def _thresholds(self) -> np.ndarray:
        thresholds = [round(site.rate * 2**16) for site in self.sites.values()]
        return np.array(thresholds, np.uint16).repeat(self.layout.sizes)

    def draw_kept(self, record_count: int, rng: np.random.Generator) -> np.ndarray:
        """For each record, which units of all sites it keeps."""
        # Sixteen bits a unit are precise enough, and four times cheaper than a float.
        size = record_count * self.layout.size
        bits = rng.bit_generator.random_raw(-(-size // 4)).view(np.uint16)
        return bits[:size].reshape(record_count, self.layout.size) >= self._thresholds

    def draw_masks(self, counts: list[int], rngs: list[np.random.Generator]) -> dict[str, Tensor]:
        """Factors as (models, records, ...), each model's from its own generator."""
        if not self.sites:
            return {}
        kept = np.zeros((len(counts), max(1, *counts), self.layout.size), bool)
        for rows, count, rng in zip(kept, counts, rngs, strict=True):
            rows[:count] = self.draw_kept(count, rng)
        masks = self.layout.split(torch.from_numpy(kept))
        return {name: mask * (1 / (1 - self.sites[name].rate)) for name, mask in masks.items()}


def name_site(call_index: int) -> str:
    return f"dropout.{call_index}"


def list_dropout_calls(graph: ModelGraph) -> list[Operation]:
    return [operation for operation in graph.operations if operation.name == "dropout"]


def find_dropout_sites(training: ModelGraph, evaluation: ModelGraph) -> DropoutSites:
    """The graphs are of different batch sizes, which shows whether a tensor leads with records."""
    calls = list_dropout_calls(training), list_dropout_calls(evaluation)
    sizes = [next(iter(graph.inputs.values())).shape[0] for graph in (training, evaluation)]
    sites = {}
    # Masks apply in both modes, so the calls must be the same in both.
    pairs = zip(*calls, strict=True) if len(calls[0]) == len(calls[1]) else ()
    for index, (call, other) in enumerate(pairs):
        shape, rate = call.shape[1:], compute_dropout_rate([call])
        if not (0 < rate < 1 and [call.shape, other.shape] == [(n, *shape) for n in sizes]):
            continue
        layer = call
        while not layer.parameters and layer.sources:
            layer = layer.sources[0]
        is_convolution = layer.name in CONVOLUTION_FUNCTIONS
        channels_first = is_convolution and len(shape) > 1 and shape[0] == layer.shape[1]
        shape = (*shape[1:], shape[0]) if channels_first else shape
        has_units = channels_first or (layer.name == "linear" and shape[-1:] == layer.shape[-1:])
        affine = parse_affine(layer) if has_units else None
        rate = call.get_argument(1, "p", 0.5)
        bias = affine.bias if affine else None
        sites[name_site(index)] = DropoutSite(rate, shape, channels_first, bias)
    return DropoutSites(sites)


class MaskSubstitution(TorchFunctionMode):
    """Makes dropout calls multiply by given factors, in training and in evaluation mode."""

    def __init__(self, dropout: DropoutSites, masks: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._sites, self._masks, self._call_count = dropout.sites, masks, 0

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if get_function_name(func) == "dropout":
            name, self._call_count = name_site(self._call_count), self._call_count + 1
            if (mask := self._masks.get(name)) is not None:
                mask = mask.movedim(-1, 1) if self._sites[name].channels_first else mask
                # A mask covers the longest possible record, and a batch may be shorter.
                return args[0] * mask[tuple(map(slice, args[0].shape))].to(args[0])
        return func(*args, **kwargs or {})
