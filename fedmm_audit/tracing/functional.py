"""A module as a pure function of its weights and inputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedmm_audit.data.records import Modality
from fedmm_audit.errors import InputError
from fedmm_audit.layout import Layout
from fedmm_audit.tasks.task import Task
from fedmm_audit.tracing.graph import ModelGraph
from fedmm_audit.tracing.inputs import (
    EXAMPLE_COUNT,
    ModelDefinition,
    Tensors,
    extract_logits,
    generate_examples,
    shorten_examples,
)
from fedmm_audit.tracing.interception import capture_layer_call
from fedmm_audit.tracing.module_state import ModuleState, run_backward, track_writes
from fedmm_audit.tracing.operations import get_input_features
from fedmm_audit.tracing.specs import AffineSpec, Weights
from fedmm_audit.tracing.tracer import trace_model
from fedmm_audit.tracing.verification import is_reproduced

_CPU = torch.device("cpu")
_WEIGHT_NOISE = 0.02


class Mode(Enum):
    TRAIN = auto()
    REPLAY = auto()
    """As in training, but without dropout: layers normalize by the batch's own statistics."""
    EVALUATE = auto()


class FunctionalModule:
    """One module serves all clients, so no pass reads what an earlier one wrote."""

    def __init__(
        self,
        definition: ModelDefinition,
        task: Task,
        load_checkpoint: Callable[[nn.Module], object] | None = None,
        uploads_buffers: bool = True,
    ) -> None:
        self.definition, self.module, self.name = definition, definition.module, definition.name
        self.task, self.schema, self.device = task, task.schema, _CPU
        limit = definition.max_example_steps
        modalities = [
            replace(m, shape=(min(limit, m.shape[0]), *m.shape[1:])) if limit else m
            for m in self.schema.modalities
        ]
        self.example_schema = replace(self.schema, modalities=tuple(modalities))
        self._needs_padding: dict[str, bool] = {}
        # A buffer that is initialized from its first batch is written only in this pass.
        with track_writes(self.module) as initialized:
            self._check_forward()
        if load_checkpoint:
            initialized.clear()
            load_checkpoint(self.module)
        trained = {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        if not trained:
            raise InputError(f"{self.name} has no parameter that needs a gradient.")
        self.uploads_buffers = uploads_buffers
        self._batch_norms = {
            name: layer
            for name, layer in self.module.named_modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        }
        self.mixing_layers = [
            name
            for name, layer in self._batch_norms.items()
            if not layer.affine or layer.weight.requires_grad
        ]
        self._state = ModuleState(self.module)
        written = self._state.find_writes(self._run_example_step)
        self.written_tensors = list(dict.fromkeys(written + initialized))
        """The buffers and parameters that a pass writes. Only writes to uploaded buffers last."""
        buffers = self._select_uploaded_buffers(written) if uploads_buffers else {}
        self._buffer_dtypes = {name: buffer.dtype for name, buffer in buffers.items()}
        tensors = {name: x.detach().float() for name, x in (trained | buffers).items()}
        self.layout = Layout({name: tuple(x.shape) for name, x in tensors.items()}, tuple(buffers))
        self.initial_weights = torch.cat([tensor.flatten() for tensor in tensors.values()])
        statistics = [name for name in written if name not in trained]
        local = [name for name in statistics if name not in buffers]
        self._layers_in_training_mode = {
            Mode.TRAIN: [],
            Mode.REPLAY: self._find_statistics_layers(statistics),
            Mode.EVALUATE: self._find_statistics_layers(local),
        }

    def __call__(
        self,
        weights: Tensors,
        values: Tensors,
        lengths: Tensors,
        mode: Mode = Mode.REPLAY,
        interception: AbstractContextManager | None = None,
    ) -> Tensor:
        """The logits, on the device of `values`. Weights that are left out are the module's. In
        training, the buffers in `weights` are replaced by their new values."""
        device = next(iter(values.values())).device
        inputs = {k: v.to(self.device) for k, v in self._build_inputs(values, lengths).items()}
        tensors = {name: weight.to(self.device) for name, weight in weights.items()}
        tensors |= {name: tensors[name].clone() for name in self.written_tensors if name in tensors}
        for name in tensors.keys() & self._buffer_dtypes:
            buffer, dtype = tensors[name].detach(), self._buffer_dtypes[name]
            buffer = (buffer if dtype.is_floating_point else buffer.round()).to(dtype)
            # A defense's noise can make a variance or a count negative.
            is_unsigned = name.endswith(("running_var", "num_batches_tracked"))
            tensors[name] = buffer.clamp(min=0) if is_unsigned else buffer
        self.reset_state()
        self._set_mode(mode, self._layers_in_training_mode[mode])
        with self._use_device(), interception or nullcontext():
            arguments = self.definition.bind_inputs(inputs)
            output = torch.func.functional_call(self.module, tensors, *arguments)
        if mode is Mode.TRAIN:
            weights |= {name: tensors[name] for name in self._buffer_dtypes if name in weights}
        return self.task.expand_logits(extract_logits(output)).to(device)

    def compute_losses(self, logits: Tensor, targets: Tensor, lengths: Tensors) -> Tensor:
        if not self.definition.loss:
            return self.task.compute_losses(logits, targets, lengths)
        # The loss of a binary head gets its one logit, and the second class's probability.
        arguments = (x[:, -self._output_width :].to(self.device) for x in (logits, targets))
        with self._use_device():
            return self.definition.loss(*arguments).reshape(len(logits)).to(logits.device)

    def reset_state(self) -> None:
        self._state.restore()

    def perturb_weights(self) -> Tensor:
        """Near the initial weights, which may be zero and so hide what a layer does."""
        noise = torch.randn(self.layout.size, generator=torch.Generator().manual_seed(0))
        return self.initial_weights + _WEIGHT_NOISE * noise

    def generate_examples(
        self, seed: int = 0, count: int = EXAMPLE_COUNT
    ) -> tuple[Tensors, Tensors]:
        return generate_examples(self.example_schema, seed, count)

    def trace(self, values: Tensors, lengths: Tensors, mode: Mode = Mode.TRAIN) -> ModelGraph:
        """Traces on the CPU, on records that are padded to their full size."""
        with self._visit_cpu():
            self._set_mode(mode, self._layers_in_training_mode[mode])
            return trace_model(self.module, _join_inputs(values, lengths), self._call_directly)

    def capture_inputs(
        self, layer: AffineSpec, weights: Weights, values: Tensors, lengths: Tensors
    ) -> Tensor:
        """All inputs of a dense layer or GRU, as (records, positions, width)."""
        # Probed beforehand, because the probe's own passes must not be captured.
        self._build_inputs(values, lengths)
        call = capture_layer_call(
            self.module, layer.weight, partial(self, dict(weights), values, lengths)
        )
        return get_input_features(call).to(next(iter(values.values())).device)

    def extract_features(
        self, modality: Modality, layer: AffineSpec, weights: Weights, records: Tensor
    ) -> Tensor:
        """The inputs in `layer.columns`. Random examples stand in for the other modalities."""
        values, lengths = self.generate_examples(count=len(records))
        if modality.has_steps:
            lengths[modality.name] = torch.full((len(records),), records.shape[1])
        inputs = self.capture_inputs(layer, weights, values | {modality.name: records}, lengths)
        return inputs.to(records.device)[..., layer.columns]

    def move_to(self, device: torch.device) -> None:
        """A module that works only on the CPU stays there."""
        if device == self.device:
            return
        for modality in self.schema.modalities:
            self.needs_padding(modality)
        self._state.move_to(device)
        self.device = device
        try:
            values, lengths = self.generate_examples()
            self.compute_losses(self({}, values, lengths), self._generate_targets(), lengths)
        except Exception:
            self._state.move_to(_CPU)
            self.device = _CPU

    def needs_padding(self, modality: Modality) -> bool:
        """False if the logits are the same on a batch that ends with its longest record."""
        if modality.name not in self._needs_padding:
            # The probe passes tensors of the sizes that it compares.
            self._needs_padding[modality.name] = False
            self._needs_padding[modality.name] = modality.has_steps and self._reads_padding(
                modality.name
            )
        return self._needs_padding[modality.name]

    @torch.no_grad()
    def _reads_padding(self, name: str) -> bool:
        examples = self.generate_examples(count=2)
        full, weights = examples[0][name].shape[1], self.layout.split(self.perturb_weights())
        try:
            for length in {1, (full + 1) // 2, full // 2 + 1}:
                values, lengths = shorten_examples(*examples, name, torch.tensor([length] * 2))
                trimmed = self(weights, values | {name: values[name][:, :length]}, lengths)
                padded = self(weights, values, lengths)[:, : trimmed.shape[1]]
                if not is_reproduced(padded, trimmed):
                    return True
        except Exception:  # The module may need its full input size.
            return True
        return False

    def _build_inputs(self, values: Tensors, lengths: Tensors) -> Tensors:
        padded = dict(values)
        for modality in self.schema.modalities:
            tensor = values[modality.name]
            shortfall = modality.shape[0] - tensor.shape[1]
            if modality.has_steps and shortfall and self.needs_padding(modality):
                amounts = (0, 0) * (tensor.dim() - 2) + (0, shortfall)
                padded[modality.name] = nn.functional.pad(tensor, amounts)
        return _join_inputs(padded, lengths)

    def _call_directly(self, inputs: Tensors) -> Any:
        args, kwargs = self.definition.bind_inputs(inputs)
        return extract_logits(self.module(*args, **kwargs))

    def _set_mode(self, mode: Mode, layers_in_training_mode: list[str]) -> None:
        self.module.train(mode is Mode.TRAIN)
        for name in layers_in_training_mode:
            self.module.get_submodule(name).training = True
        for name, layer in self._batch_norms.items():
            is_tracked = self.uploads_buffers and layer.running_mean is not None
            layer.training = name in self.mixing_layers and not (
                is_tracked and mode is Mode.EVALUATE
            )
            layer.track_running_stats = (is_tracked and mode is Mode.TRAIN) or not layer.training

    def _select_uploaded_buffers(self, written: list[str]) -> Tensors:
        """The statistics in its `state_dict`. A counter only repeats the client's number of steps,
        so it is left out unless a cumulative average needs it."""
        counters = [
            f"{name}.num_batches_tracked"
            for name, layer in self._batch_norms.items()
            if layer.momentum is None
        ]
        saved = self.module.state_dict(keep_vars=True)
        return {
            name: buffer
            for name, buffer in self.module.named_buffers()
            if name in written and name in saved and buffer.isfinite().all()
            if buffer.is_floating_point() or name in counters
        }

    def _use_device(self) -> AbstractContextManager:
        """Tensors that the module creates without naming a device are created on its own."""
        return nullcontext() if self.device == _CPU else self.device

    @contextmanager
    def _visit_cpu(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device != _CPU:
                self._state.move_to(_CPU)
                stack.callback(self._state.move_to, self.device)
            stack.callback(self.reset_state)
            self.reset_state()
            yield

    def _generate_targets(self, count: int = EXAMPLE_COUNT) -> Tensor:
        return torch.from_numpy(self.task.encode_targets(self.task.generate_labels(count)))

    def _check_forward(self) -> None:
        values, lengths = self.generate_examples()
        inputs = _join_inputs(values, lengths)
        shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in inputs.items())
        expected = (EXAMPLE_COUNT, len(self.schema.classes))
        self.module.eval()
        try:
            with torch.no_grad():
                output = self._call_directly(inputs)
        except Exception as error:
            raise InputError(f"{self.name} fails on the inputs {shapes}: {error!r}") from error
        logits = self.task.expand_logits(output) if isinstance(output, Tensor) else torch.empty(())
        if logits.dim() != self.task.logit_rank or (len(logits), logits.shape[-1]) != expected:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"{self.name} must return logits of shape {expected} for the inputs {shapes}, not "
                f"{found}. They may also be the first item of a tuple, or `logits` in a dict."
            )
        self._output_width = output[0].numel()
        try:
            self.compute_losses(logits, self._generate_targets(), lengths)
        except Exception as error:
            raise InputError(
                f"The loss of {self.name} must take logits and targets of shape {expected}, and "
                f"return one value for each record: {error!r}"
            ) from error

    def _run_example_step(self) -> None:
        self._set_mode(Mode.TRAIN, [])
        values, lengths = self.generate_examples(count=2)
        try:
            logits = self.task.expand_logits(self._call_directly(_join_inputs(values, lengths)))
            losses = self.compute_losses(logits, self._generate_targets(2), lengths)
            run_backward(self.module, losses)
        except Exception as error:
            raise InputError(f"{self.name} fails in training mode: {error!r}") from error

    def _find_statistics_layers(self, written: list[str]) -> list[str]:
        """The layers that write these buffers. They run in training mode, on their input's
        statistics, unless they would then also apply dropout."""
        layers = list(dict.fromkeys(name.rpartition(".")[0] for name in written))
        if not layers or self._is_deterministic(layers):
            return layers
        return [layer for layer in layers if self._is_deterministic([layer])]

    def _is_deterministic(self, layers_in_training_mode: list[str]) -> bool:
        self._set_mode(Mode.REPLAY, layers_in_training_mode)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            rng_state = torch.get_rng_state()
            self._call_directly(_join_inputs(*self.generate_examples(count=2)))
            self.reset_state()
            return torch.equal(rng_state, torch.get_rng_state())


def _join_inputs(values: Mapping[str, Tensor], lengths: Mapping[str, Tensor]) -> Tensors:
    return {**values, **{f"{name}_length": tensor for name, tensor in lengths.items()}}
