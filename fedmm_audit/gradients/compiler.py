"""Choosing a kernel for each operation of a model's graph.

The graph proposes a program, and `verification` compares it with autograd. Reshapes, masks and
divisions by lengths therefore need no rules of their own.
"""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

import numpy as np
from torch import Tensor

from fedmm_audit.data.records import Modality
from fedmm_audit.gradients.kernels import layers, pooling
from fedmm_audit.gradients.kernels.convolution import apply_conv_block, supports_block
from fedmm_audit.gradients.kernels.layers import Kernel
from fedmm_audit.gradients.kernels.recurrence import apply_gru
from fedmm_audit.gradients.program import Branch, KernelProgram
from fedmm_audit.tracing import operations
from fedmm_audit.tracing.dropout import DropoutSites, list_dropout_calls, name_site
from fedmm_audit.tracing.functional import FunctionalModule
from fedmm_audit.tracing.graph import ModelGraph, Operation
from fedmm_audit.tracing.verification import fit_input_scaling

_ANALYTIC_FUNCTIONS = frozenset(
    (
        *operations.LAYOUT_FUNCTIONS,
        *("sum", "mean", "softmax", "log_softmax", "matmul", "bmm", "einsum", "gather"),
        "_pad_packed_sequence",
    )
)
"""If a composition of these agrees with the kernels on random inputs, it agrees on all. A `clamp`
or a comparison could act only on inputs that the verification does not try."""


class UnsupportedOperationError(Exception):
    """Has the label of an operation without a kernel."""


def compile_graph(
    function: FunctionalModule, graph: ModelGraph, dropout: DropoutSites
) -> KernelProgram:
    """An unverified program. Raises `UnsupportedOperationError`."""
    compiler, modalities = _Compiler(function, graph, dropout), function.schema.modalities
    # In order of execution, which is the usual order of concatenation.
    order = {m: graph.list_descendants(graph.inputs[m.name]) for m in modalities}
    if not all(order.values()):
        raise UnsupportedOperationError("an input that is never read")
    branches, consumers = [], list[Operation]()
    for modality in sorted(order, key=lambda m: graph.operations.index(order[m][0])):
        kernels, consumers = compiler.compile_chain(
            graph.inputs[modality.name], compiler.reads_several_modalities
        )
        if len(consumers) == 1 and function.task.logit_rank == 2:
            kernels.append(pooling.apply_mean)
        reads_lengths = bool(graph.list_descendants(graph.inputs[f"{modality.name}_length"]))
        scaling = _fit_scaling(function, graph, modality)
        branches.append(Branch(modality, tuple(kernels), scaling, reads_lengths))
    head = compiler.compile_head(consumers)
    compiler.check_coverage()
    return KernelProgram(
        tuple(branches), len(consumers) > 1, head, function.task, function.layout, dropout
    )


class _Compiler:
    def __init__(self, function: FunctionalModule, graph: ModelGraph, sites: DropoutSites) -> None:
        self.graph, self.layout, self.sites = graph, function.layout, sites.sites
        self.weights: dict[str, Tensor] = dict(function.module.named_parameters())
        self.site_names = {op: name_site(i) for i, op in enumerate(list_dropout_calls(graph))}
        sources = [graph.inputs[modality.name] for modality in function.schema.modalities]
        self.descendants = [set(graph.list_descendants(source)) for source in sources]
        self.compiled: set[Operation] = set()

    def reads_several_modalities(self, layer: Operation) -> bool:
        return sum(layer in reached for reached in self.descendants) > 1

    def compile_head(self, consumers: list[Operation]) -> tuple[Kernel, ...]:
        """Two consumers of the branches' rows are attention: its scores, and what follows it."""
        *scoring, first = consumers
        kernels: list[Kernel] = []
        if scoring:
            chain, _ = self.compile_chain(scoring[0], lambda layer: layer is first)
            kernels.append(partial(pooling.apply_attention, tuple(chain)))
        if first.parameters:
            kernels += self.compile_chain(first, lambda _: False)[0]
        return tuple(kernels)

    def compile_chain(
        self, operation: Operation, is_end: Callable[[Operation], bool]
    ) -> tuple[list[Kernel], list[Operation]]:
        """From an input or a layer, as far as each layer has one consumer. Also returns the
        consumers of the last."""
        kernels: list[Kernel] = []
        is_first = False
        while consumers := self.graph.list_next_layers(operation):
            following = self.graph.list_between(operation, consumers[0])
            following = list(takewhile(lambda other: other.name != "softmax", following))
            if operation.parameters:
                kernels += _LAYERS.get(operation.name, _refuse_layer)(
                    self, operation, following, is_first
                )
                self.compiled.add(operation)
            kernels += self._compile_between(operation, following, consumers)
            if len(consumers) > 1 or not consumers[0].parameters or is_end(consumers[0]):
                return kernels, consumers
            is_first, operation = not operation.parameters, consumers[0]
        raise UnsupportedOperationError(operation.label)

    def check_coverage(self) -> None:
        for operation in set().union(*self.descendants) - self.compiled:
            is_idle_dropout = operation.name == "dropout" and not self._drops_units(operation)
            if operation.name not in (*_ANALYTIC_FUNCTIONS, "output") and not is_idle_dropout:
                raise UnsupportedOperationError(operation.label)
        names = [name for operation in self.compiled for name in operation.parameters]
        if sorted(names) != sorted(self.layout.shapes):
            raise UnsupportedOperationError("a parameter that is unused or shared")

    def _drops_units(self, operation: Operation) -> bool:
        return operations.compute_dropout_rate([operation]) > 0

    def _compile_between(
        self, previous: Operation, following: list[Operation], consumers: list[Operation]
    ) -> list[Kernel]:
        kernels: list[Kernel] = []
        names = [operation.name for operation in following]
        averages = "sum" in names or "mean" in names
        is_reduced = averages or len(consumers) > 1
        if previous.name == "gru" and not is_reduced:
            kernels.append(pooling.select_last)
        flattens = previous.name in ("input", "embedding", *operations.CONVOLUTION_FUNCTIONS)
        is_transposed, may_activate = False, bool(previous.parameters)
        for operation in following:
            # A second activation, or one on the input, could hide a clamp from the verification.
            if operation.name in _ACTIVATIONS and may_activate:
                may_activate = False
                kernels.append(_ACTIVATIONS[operation.name])
                self.compiled.add(operation)
            elif (site := self.site_names.get(operation, "")) in self.sites:
                kernels.append(partial(layers.apply_dropout, site, self.sites[site].rate))
                self.compiled.add(operation)
            elif operation.name in ("sum", "mean"):
                kernels.append(pooling.apply_mean)
                flattens = False
            elif operation.name in operations.TRANSPOSING_FUNCTIONS:
                is_transposed = not is_transposed
            elif flattens and len(operation.shape) == 2 and len(previous.shape) > 2:
                is_planar = previous.name.startswith("conv") or len(previous.shape) == 4
                width, channels_first = operation.shape[1], is_planar != is_transposed
                kernels.append(partial(pooling.apply_flatten, width, channels_first))
                flattens = False
        return kernels


def _compile_linear(
    compiler: _Compiler, layer: Operation, following: list[Operation], is_first: bool
) -> list[Kernel]:
    if not (affine := operations.parse_affine(layer)):
        raise UnsupportedOperationError(layer.label)
    return [partial(layers.apply_linear, affine, is_first)]


def _compile_convolution(
    compiler: _Compiler, layer: Operation, following: list[Operation], is_first: bool
) -> list[Kernel]:
    block = operations.parse_conv_block(layer, following, compiler.weights)
    if not (block and supports_block(block)):
        raise UnsupportedOperationError(layer.label)
    compiler.compiled.update(
        [op for op in following if op.name in operations.POOLING_FUNCTIONS][:1]
    )
    return [partial(apply_conv_block, block, operations.get_input_maps(layer).shape[1], is_first)]


def _compile_embedding(
    compiler: _Compiler, layer: Operation, following: list[Operation], is_first: bool
) -> list[Kernel]:
    rescales = layer.get_argument(3, "max_norm") or layer.get_argument(5, "scale_grad_by_freq")
    if rescales or not is_first:
        raise UnsupportedOperationError(layer.label)
    padding_index = layer.get_argument(2, "padding_idx")
    return [partial(layers.apply_embedding, layer.parameters[0], padding_index)]


def _compile_gru(
    compiler: _Compiler, layer: Operation, following: list[Operation], is_first: bool
) -> list[Kernel]:
    gru = operations.parse_gru(layer)
    if not gru or gru.reverse or len(layer.parameters) > 4:
        raise UnsupportedOperationError(layer.label)
    return [partial(layers.apply_linear, gru.input, is_first), partial(apply_gru, gru.hidden)]


def _refuse_layer(compiler: _Compiler, layer: Operation, *_: object) -> list[Kernel]:
    raise UnsupportedOperationError(layer.label)


_LAYERS: dict[str, Callable[..., list[Kernel]]] = {
    "linear": _compile_linear,
    "conv1d": _compile_convolution,
    "conv2d": _compile_convolution,
    "embedding": _compile_embedding,
    "gru": _compile_gru,
}
_ACTIVATIONS: dict[str, Kernel] = {
    "relu": layers.apply_relu,
    "relu_": layers.apply_relu,
    "tanh": layers.apply_tanh,
}


def _fit_scaling(
    function: FunctionalModule, graph: ModelGraph, modality: Modality
) -> tuple[np.ndarray, np.ndarray] | None:
    """By channel, from the first layer's input. None for the identity, or if nothing fits."""
    records = function.generate_examples()[0][modality.name]
    layer = graph.list_next_layers(graph.inputs[modality.name])[0]
    if layer.name in operations.CONVOLUTION_FUNCTIONS:
        maps = operations.get_input_maps(layer)
        observed = maps.permute(0, 3, 1, 2) if modality.form == "pixels" else maps.squeeze(1)
    elif layer.name in ("linear", "gru"):
        observed = operations.get_input_features(layer)
    else:
        return None
    if observed.numel() != records.numel():
        return None
    scaling = fit_input_scaling(records, observed.reshape_as(records), modality.form)
    if not scaling or ((scaling.scale == 1).all() and not scaling.offset.any()):
        return None
    return scaling.scale.flatten().numpy(), scaling.offset.flatten().numpy()
