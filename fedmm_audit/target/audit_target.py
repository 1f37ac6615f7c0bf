"""A module and its task, as federations train it and attacks read it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedmm_audit import devices
from fedmm_audit.data.records import Records
from fedmm_audit.gradients.autograd import Autograd
from fedmm_audit.gradients.batch import Batch, gather_batch
from fedmm_audit.gradients.compiler import UnsupportedOperationError, compile_graph
from fedmm_audit.gradients.program import Generators, KernelProgram, Rows
from fedmm_audit.gradients.verification import verify_program
from fedmm_audit.tasks.task import Lengths, Task
from fedmm_audit.tracing.dropout import DropoutSites, find_dropout_sites
from fedmm_audit.tracing.functional import FunctionalModule, Mode
from fedmm_audit.tracing.graph import ModelGraph
from fedmm_audit.tracing.inputs import ModelDefinition
from fedmm_audit.tracing.patterns import PatternMatcher
from fedmm_audit.tracing.specs import EncoderSpec, OutputSpec

_MAX_MASK_ENTRIES = 2**18
"""For each record. Larger dropout masks are left to torch, unless kernels need them."""
_EVALUATION_VALUES = (2**17, 2**21)
_EVALUATION_BATCH = 64
"""Records in one pass, unless they hold fewer or more values than `_EVALUATION_VALUES`."""


@dataclass(frozen=True)
class GroupLimits:
    """How many clients should train in one pass. By default, one."""

    weights: float = 0
    rows: float = inf
    steps: float = inf


def _share_with_prototype[Result](analyse: Callable[[Any], Result]) -> cached_property[Result]:
    return cached_property(
        lambda target: (
            getattr(target.prototype, analyse.__name__) if target.prototype else analyse(target)
        )
    )


class AuditTarget:
    """Its flat weights are the module's trainable parameters, and then its uploaded buffers. The
    module is traced when something first needs its graph."""

    prototype: AuditTarget | None = None
    """A target of the same structure that no client trains, and whose analysis this one uses."""

    def __init__(
        self,
        definition: ModelDefinition,
        task: Task,
        load_checkpoint: Callable[[nn.Module], object] | None = None,
        uploads_buffers: bool = True,
        device: torch.device | None = None,
    ) -> None:
        self.function = FunctionalModule(definition, task, load_checkpoint, uploads_buffers)
        self.module, self.name = definition.module, definition.name
        self.task, self.schema = task, task.schema
        self.layout, self.initial_weights = self.function.layout, self.function.initial_weights
        self.function.move_to(device or devices.current())

    @_share_with_prototype
    def graph(self) -> ModelGraph:
        return self.function.trace(*self.function.generate_examples())

    @_share_with_prototype
    def encoders(self) -> dict[str, EncoderSpec]:
        """What solvers know of each modality's layers."""
        matcher = PatternMatcher(self.function, self.graph)
        return {m.name: matcher.match_encoder(m) for m in self.schema.modalities}

    @_share_with_prototype
    def output_spec(self) -> OutputSpec | None:
        return PatternMatcher(self.function, self.graph).match_output()

    @cached_property
    def last_layer(self) -> list[str]:
        """The names of its trainable parameters."""
        layers = [operation for operation in self.graph.operations if operation.parameters]
        return [name for name in self.layout.shapes if layers and name in layers[-1].parameters]

    @property
    def has_backbone(self) -> bool:
        """Whether any parameter before the last layer is trained."""
        return len(self.layout.shapes) > len(self.last_layer) + len(self.layout.buffer_names)

    @cached_property
    def dropout(self) -> DropoutSites:
        """The sites whose masks are drawn here, so that kernels and autograd get the same."""
        is_small = self._all_dropout.layout.size <= _MAX_MASK_ENTRIES
        return self._all_dropout if is_small or self._verified_program else DropoutSites({})

    @cached_property
    def autograd(self) -> Autograd:
        is_recurrent = any(op.name in ("gru", "lstm") for op in self.graph.operations)
        return Autograd(
            self.function, self._all_dropout, lambda name: self.encoders[name].table, is_recurrent
        )

    @cached_property
    def program(self) -> KernelProgram | None:
        """Set on a CPU, if every operation has a kernel."""
        return self._verified_program if self.function.device.type == "cpu" else None

    @cached_property
    def group_limits(self) -> GroupLimits:
        # After the first step, clients' weights differ and kernels have nothing to share.
        return GroupLimits(weights=2.5e6, rows=40, steps=1) if self.program else GroupLimits()

    def build_training_batch(self, records: Records, rows: Rows, rngs: Generators) -> Batch:
        masks = self.dropout.draw_masks(list(map(len, rows)), rngs)
        seeds = [int(rng.integers(2**63)) for rng in rngs if not self._verified_program]
        batch = gather_batch(self.schema, records, rows)
        return replace(batch, masks=masks, mode=Mode.TRAIN, seeds=tuple(seeds))

    def compute_gradients(
        self, weights: Tensor, batch: Batch, create_graph: bool = False
    ) -> Tensor:
        """The gradient of each model's loss by autograd, with both as (models, parameters)."""
        return self.autograd.compute_gradients(weights, batch.to(weights.device), create_graph)

    def compute_mean_gradients(
        self,
        weights: Tensor,
        records: Records,
        rows: Rows,
        rngs: Generators,
        logit_scales: Sequence[Tensor] = (),
    ) -> Tensor:
        """For each model, the gradient of its rows' mean loss in training."""
        scales = torch.stack(list(logit_scales)) if logit_scales else None
        if program := self._select_program(records, rows):
            gradients = program.compute_mean_gradients(weights.cpu(), records, rows, rngs, scales)
            return gradients.to(weights.device)
        batch = self.build_training_batch(records, rows, rngs)
        if scales is not None:
            batch = replace(batch, logit_scales=scales[:, None].expand(*batch.shares.shape, -1))
        return self.compute_gradients(weights, batch)

    def compute_record_gradients(
        self, weights: Tensor, records: Records, rows: np.ndarray
    ) -> Tensor:
        """One model's per-sample gradients, without dropout."""
        if program := self._select_program(records, [rows]):
            return program.compute_record_gradients(weights.cpu(), records, rows).to(weights.device)
        batch = gather_batch(self.schema, records, list(rows[:, None]))
        batch = replace(batch, mode=Mode.EVALUATE)
        return self.compute_gradients(weights.expand(len(rows), -1), batch)

    def sum_clipped_gradients(
        self, weights: Tensor, records: Records, rows: Rows, rngs: Generators, clip: float
    ) -> Tensor:
        """For each model, the sum of its clipped per-sample gradients in training."""
        if program := self._select_program(records, rows):
            sums = program.sum_clipped_gradients(weights.cpu(), records, rows, rngs, clip)
            return sums.to(weights.device)
        batch = self.build_training_batch(records, rows, rngs).to(weights.device)
        return torch.stack(
            [
                self.autograd.sum_clipped_gradients(row, batch.select_model(model), clip)
                for model, row in enumerate(weights.detach())
            ]
        )

    def predict(
        self, weights: Tensor, records: Records, rows: np.ndarray, mode: Mode = Mode.EVALUATE
    ) -> np.ndarray:
        """Class probabilities, or transcripts."""
        predictions = self.map_logits(
            weights,
            records,
            rows,
            lambda logits, _, lengths: self.task.decode_logits(logits, lengths),
            mode,
        )
        return self.task.stack_predictions(predictions)

    def compute_confidences(
        self, weights: Tensor, records: Records, rows: np.ndarray
    ) -> np.ndarray:
        return np.array(self.map_logits(weights, records, rows, self.task.compute_confidences))

    @torch.no_grad()
    def map_logits[Item](
        self,
        weights: Tensor,
        records: Records,
        rows: np.ndarray,
        function: Callable[[Tensor, np.ndarray, Lengths], Iterable[Item]],
        mode: Mode = Mode.EVALUATE,
    ) -> list[Item]:
        """An item for each row, from one model's logits, the labels and lengths."""
        weights, items = weights.to(self.function.device), dict[int, Item]()
        # Records of similar length share a batch, which saves work on padding.
        sizes = sum(
            records.lengths[m.name][rows] * prod(m.shape[m.has_steps :])
            for m in self.schema.modalities
        )
        order = np.argsort(-np.asarray(sizes), stable=True)
        while len(order):
            least, most = (n // max(1, np.take(sizes, order[0])) for n in _EVALUATION_VALUES)
            indices, order = np.split(order, [max(1, np.clip(_EVALUATION_BATCH, least, most))])
            batch_rows = rows[indices]
            lengths = {k: torch.tensor(v[batch_rows]) for k, v in records.lengths.items()}
            if program := self._select_program(records, [batch_rows]):
                logits = program.compute_logits(weights, records, batch_rows)
            else:
                batch = gather_batch(self.schema, records, [batch_rows]).to(weights.device)
                named = self.function.layout.split(weights)
                batch = replace(batch.select_model(0), mode=mode)
                logits = self.autograd.compute_logits(named, batch).cpu()
            results = function(logits, records.labels[batch_rows], lengths)
            items.update(zip(indices.tolist(), results, strict=True))
        return [items[index] for index in range(len(rows))]

    def _select_program(self, records: Records, rows: Rows) -> KernelProgram | None:
        is_usable = self.program and self.program.accepts_rows(records, np.concatenate(rows))
        return self.program if is_usable else None

    @_share_with_prototype
    def _all_dropout(self) -> DropoutSites:
        if self.function.definition.max_example_steps:  # Masks would be shorter than records.
            return DropoutSites({})
        evaluation = self.function.trace(
            *self.function.generate_examples(count=3), mode=Mode.REPLAY
        )
        return find_dropout_sites(self.graph, evaluation)

    @_share_with_prototype
    def _verified_program(self) -> KernelProgram | None:
        function = self.function
        has_hooks = any(x._backward_hooks or x._backward_pre_hooks for x in self.module.modules())
        if function.definition.loss or function.written_tensors or has_hooks:
            return None
        try:
            program = compile_graph(function, self.graph, self._all_dropout)
        except UnsupportedOperationError:
            return None
        return verify_program(program, self.autograd)
