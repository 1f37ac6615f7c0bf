"""Gradients of any module. `torch.vmap` batches its copies where it can, and a loop otherwise."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedmm_audit.gradients.batch import Batch
from fedmm_audit.tracing.dropout import DropoutSites, MaskSubstitution
from fedmm_audit.tracing.functional import FunctionalModule, Mode
from fedmm_audit.tracing.interception import EmbeddingSubstitution

_MAX_GRADIENT_ENTRIES = 8_000_000
"""Of the per-sample gradients that are held at once."""

LossReduction = Callable[[Tensor, Tensor], Tensor]
"""From each record's loss, and the logits, to the number that a step lowers."""


@dataclass(frozen=True)
class Autograd:
    function: FunctionalModule
    dropout: DropoutSites
    find_table: Callable[[str], str | None]
    """The embedding table that reads a modality. Attacks pass vectors in place of its tokens."""
    is_recurrent: bool
    _vmap_failures: set[tuple[Mode, bool]] = field(default_factory=set)

    def compute_gradients(self, weights: Tensor, batch: Batch, create_graph: bool) -> Tensor:
        """The gradient of each model's loss, with both as (models, parameters)."""
        # Padding rows may give NaN, and each model's randomness needs a seed of its own.
        is_uniform = len(weights) > 1 and not batch.seeds and bool(batch.shares.all())
        if is_uniform and (tensors := self._try_vmap(weights, batch, create_graph)):
            return torch.cat(tensors, dim=1)
        gradients = [
            self.compute_gradient(row, batch.select_model(model), create_graph)
            for model, row in enumerate(weights)
        ]
        return gradients[0][None] if len(gradients) == 1 else torch.stack(gradients)

    def compute_gradient(
        self,
        weights: Tensor,
        batch: Batch,
        create_graph: bool = False,
        reduce_losses: LossReduction | None = None,
    ) -> Tensor:
        """Of one model, on a batch that leads with records. A buffer's entries hold how much a
        pass in training lowered it."""
        weights = weights if weights.requires_grad else weights.detach().requires_grad_()
        layout = self.function.layout
        # cuDNN's recurrent layers have a backward pass only in training.
        with self._use_kernels(batch, are_plain=create_graph or batch.mode is not Mode.TRAIN):
            named = layout.split(weights)
            loss = self._compute_loss(named, batch, reduce_losses)
            (gradient,) = torch.autograd.grad(
                loss + 0 * weights[0], weights, create_graph=create_graph
            )
        for name in layout.buffer_names if batch.mode is Mode.TRAIN else ():
            span = layout.slices[name]
            gradient[span] = (weights[span] - named[name].flatten().to(weights)).detach()
        return gradient

    def sum_clipped_gradients(self, weights: Tensor, batch: Batch, clip: float) -> Tensor:
        """Of one model. The module sees each record alone, so that no layer can mix them."""
        samples = replace(batch, shares=batch.shares.sign()).map_tensors(lambda x: x[:, None])
        total, chunk_size = torch.zeros_like(weights), 1 + _MAX_GRADIENT_ENTRIES // len(weights)
        with self._use_kernels(batch, are_plain=False):
            for start in range(0, int(samples.shares.sum()), chunk_size):
                rows = slice(start, start + chunk_size)
                chunk = replace(samples, seeds=()).map_tensors(lambda x, rows=rows: x[rows])
                copies = weights.expand(len(chunk.shares), -1)
                tensors = self._try_vmap(copies, chunk, False) or [
                    self.compute_gradients(copies, chunk, False)
                ]
                norms = torch.stack([tensor.norm(dim=1) for tensor in tensors]).norm(dim=0)
                factors = clip / norms.clamp(min=clip)
                total += torch.cat([factors @ tensor for tensor in tensors])
        return total

    def compute_logits(self, weights: dict[str, Tensor], batch: Batch) -> Tensor:
        """Of one model, on a batch that leads with records."""
        values, substitution = dict(batch.values), EmbeddingSubstitution(self.function.module)
        modes: list[Any] = [MaskSubstitution(self.dropout, batch.masks)] if batch.masks else []
        for modality in self.function.schema.modalities:
            if modality.form == "tokens" and values[modality.name].is_floating_point():
                table = str(self.find_table(modality.name))
                indices = substitution.add_vectors(table, values[modality.name])
                values[modality.name] = modality.swap_padding(indices)
                modes += [substitution] * (substitution not in modes)
        return self.function(weights, values, batch.lengths, batch.mode, _enter_all(modes))

    def _compute_loss(
        self, weights: dict[str, Tensor], batch: Batch, reduce: LossReduction | None = None
    ) -> Tensor:
        scaled = logits = self.compute_logits(weights, batch)
        if batch.logit_scales is not None:
            scaled = self.function.task.scale_logits(logits, batch.logit_scales)
        losses = self.function.compute_losses(scaled, batch.targets, batch.lengths)
        return reduce(losses, logits) if reduce else (losses * batch.shares).sum()

    def _try_vmap(self, weights: Tensor, batch: Batch, create_graph: bool) -> list[Tensor] | None:
        """Each tensor's gradients as (models, entries). Packed sequences and data-dependent
        branches fail, whatever the data. An operation without a batching rule warns, and is no
        faster than a loop."""
        if (kind := (batch.mode, create_graph)) in self._vmap_failures:
            return None
        # Both run the module on their first call, which must not happen under `vmap`.
        for modality in self.function.schema.modalities:
            self.function.needs_padding(modality)
            if modality.form == "tokens" and batch.values[modality.name].is_floating_point():
                self.find_table(modality.name)
        is_shared = weights.stride(0) == 0
        tensors = {k: v for k, v in vars(batch).items() if isinstance(v, Tensor | dict)}

        def compute_loss(named_weights: dict[str, Tensor], model_tensors: dict) -> Tensor:
            with _BatchedInitialState() if self.is_recurrent else ExitStack():
                return self._compute_loss(named_weights, replace(batch, **model_tensors))

        in_dims = (None if is_shared else 0, 0)
        compute = torch.vmap(torch.func.grad(compute_loss), in_dims, randomness="different")
        try:
            with (
                warnings.catch_warnings(),
                self._use_kernels(batch, are_plain=True),
                torch.set_grad_enabled(create_graph),
            ):
                warnings.filterwarnings("error", ".*batching rule")
                named = self.function.layout.split(weights[0] if is_shared else weights)
                gradients = compute(named, tensors)
        except Exception:
            self._vmap_failures.add(kind)
            return None
        return [gradient.reshape(len(weights), -1) for gradient in gradients.values()]

    @contextmanager
    def _use_kernels(self, batch: Batch, are_plain: bool) -> Iterator[None]:
        """Seeds the module's randomness, so that it does not depend on earlier clients. Fused
        attention and recurrent kernels have neither second derivatives nor batching rules."""
        with ExitStack() as stack:
            if self.function.written_tensors:
                stack.callback(self.function.reset_state)
            stack.enter_context(torch.enable_grad())
            if are_plain:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                if self.is_recurrent:
                    stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            if batch.seeds:
                generator = torch.default_generator
                if (device := self.function.device).type == "cuda":
                    index = device.index or torch.cuda.current_device()
                    generator = torch.cuda.default_generators[index]
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(batch.seeds[0])
            yield


class _BatchedInitialState(TorchFunctionMode):
    """Recurrent kernels add to their state in place, which `vmap` allows only if it is batched."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        is_recurrent = func in (torch.gru, torch.lstm)
        if is_recurrent and isinstance(args[2], list | tuple):
            zero, state = args[0].new_zeros(()), args[1]
            state = state + zero if isinstance(state, Tensor) else [part + zero for part in state]
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
                return func(args[0], state, *args[2:], **kwargs or {})
        return func(*args, **kwargs or {})


@contextmanager
def _enter_all(contexts: list) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
