"""Matching the patterns that solvers invert against a module's graph.

The graph proposes a description, and the traced activations verify it. Reshapes, transposes and
the order of ReLU and pooling therefore need no rules of their own.
"""

from dataclasses import replace
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from fedmm_audit.data.records import Modality
from fedmm_audit.tracing import operations
from fedmm_audit.tracing.functional import FunctionalModule
from fedmm_audit.tracing.graph import ModelGraph, Operation, ParameterName
from fedmm_audit.tracing.inputs import EXAMPLE_COUNT, Tensors, shorten_examples
from fedmm_audit.tracing.specs import (
    AffineSpec,
    ConvBlockSpec,
    EncoderSpec,
    GruSpec,
    OutputSpec,
    to_maps,
)
from fedmm_audit.tracing.tracer import DROPOUT_FUNCTIONS
from fedmm_audit.tracing.verification import (
    fit_input_scaling,
    is_reproduced,
    locate_flattened_maps,
)

_EXPECTED_BETWEEN_LAYERS = (
    *DROPOUT_FUNCTIONS,
    *operations.POOLING_FUNCTIONS,
    *operations.RELU_FUNCTIONS,
    *operations.LAYOUT_FUNCTIONS,
)
"""Only chooses which operation a failed match names."""


class PatternMatcher:
    def __init__(self, probe: FunctionalModule, graph: ModelGraph) -> None:
        """`graph` is that of local training, on `probe.generate_examples()`."""
        self.probe, self.graph, self.schema = probe, graph, probe.schema
        self.values, self.lengths = probe.generate_examples()
        self.weights = {name: p.detach().cpu() for name, p in probe.module.named_parameters()}

    @torch.no_grad()
    def match_encoder(self, modality: Modality) -> EncoderSpec:
        source = self.graph.inputs[modality.name]
        if not (layers := self.graph.list_next_layers(source)):
            return EncoderSpec(unmatched=source.label)
        if modality.form == "tokens":
            return self._match_text(modality, layers)
        if layers[0].name in operations.CONVOLUTION_FUNCTIONS:
            spec = self._match_blocks(modality, source, layers[0])
        else:
            spec = self._match_projection(modality, source, layers[0])
        if spec.unmatched:
            spec = self._add_any_projection(spec, modality, source)
        if spec.projection:
            extract = partial(self.probe.extract_features, modality, spec.projection)
            spec = replace(spec, extract_features=extract)
        return replace(spec, first_layer=spec.blocks[0].affine if spec.blocks else spec.projection)

    def match_output(self) -> OutputSpec | None:
        """None unless the last trainable layer is dense, and its outputs are the logits."""
        layers = [operation for operation in self.graph.operations if operation.parameters]
        if not layers or layers[-1].name != "linear":
            return None
        affine = operations.parse_affine(layers[-1])
        logits = self.probe.task.expand_logits(torch.empty(layers[-1].shape))
        if not affine or logits.shape[-1] != len(self.schema.classes):
            return None
        if affine.bias and operations.get_input_features(layers[-1]).min() >= 0:
            return OutputSpec(affine)
        return OutputSpec(affine, partial(self.probe.capture_inputs, affine))

    def _add_any_projection(
        self, spec: EncoderSpec, modality: Modality, source: Operation
    ) -> EncoderSpec:
        """The first GRU or dense layer, for attacks that differentiate through the module."""
        descendants = self.graph.list_descendants(source)
        others = (self.graph.inputs[m.name] for m in self.schema.modalities if m != modality)
        mixed = {layer for other in others for layer in self.graph.list_descendants(other)}
        layer = next((x for x in descendants if x.parameters and x.name in ("linear", "gru")), None)
        if layer and modality.has_steps and layer not in mixed and (gru := self._parse_gru(layer)):
            features = operations.get_input_features(layer)
            if len(features) == EXAMPLE_COUNT:
                return replace(
                    spec,
                    projection=gru.input,
                    gru=gru,
                    feature_dropout=self._compute_feature_dropout(source, layer),
                    has_signed_features=bool(features.min() < 0),
                )
        if not (affine := self._find_dense_layer(modality, source)):
            return spec
        layer = next(other for other in descendants if affine.weight in other.parameters)
        dropout = self._compute_feature_dropout(source, layer)
        return replace(spec, projection=affine, feature_dropout=dropout)

    def _parse_gru(self, layer: Operation) -> GruSpec | None:
        return None if self.graph.has_shared_parameters(layer) else operations.parse_gru(layer)

    def _compute_feature_dropout(self, source: Operation, layer: Operation) -> float:
        between = self.graph.list_between(source, layer)
        following = takewhile(lambda operation: not operation.parameters, reversed(between))
        return operations.compute_dropout_rate(list(following))

    def _match_text(self, modality: Modality, layers: list[Operation]) -> EncoderSpec:
        tokens = modality.swap_padding(self.values[modality.name])
        lookup = next((layer for layer in layers if _is_lookup_of(layer, tokens)), None)
        if lookup is None:
            source = self.graph.inputs[modality.name]
            for operation in self.graph.list_descendants(source, cross_layers=False):
                if operation.name == "embedding" and not operation.parameters:
                    return EncoderSpec(unmatched=f"the frozen {operation.label}")
            return EncoderSpec(unmatched=layers[0].label)
        spec = EncoderSpec(table=lookup.args[1].name)
        descendants = self.graph.list_descendants(lookup)
        for layer in descendants:
            gru = self._parse_gru(layer)
            if gru and self._reads_single_tokens(modality, layer, gru.input):
                return replace(
                    spec,
                    projection=gru.input,
                    extract_features=partial(self.probe.extract_features, modality, gru.input),
                    gru=gru,
                    feature_dropout=operations.compute_dropout_rate(
                        self.graph.list_between(lookup, layer)
                    ),
                    skips_padding=operations.is_packed(layer) or self._ignores_padding(modality),
                )
        if self._ignores_order(modality):
            return spec
        layer = next((other for other in descendants if other.parameters), lookup)
        return replace(spec, unmatched=layer.label)

    def _reads_single_tokens(self, modality: Modality, gru: Operation, affine: AffineSpec) -> bool:
        """Whether each step's input depends on its token alone, not on position or context."""
        observed = operations.get_input_features(gru)[:1, :EXAMPLE_COUNT]
        tokens = self.values[modality.name][0, :EXAMPLE_COUNT, None]
        try:
            features = self.probe.extract_features(modality, affine, {}, tokens)
        except Exception:  # The module may reject a text of one token.
            return False
        return is_reproduced(features[:, :1].transpose(0, 1), observed)

    def _ignores_order(self, modality: Modality) -> bool:
        """Then no gradient holds the order of the words."""
        reordered = self.values | {modality.name: self.values[modality.name].roll(1, 1)}
        return is_reproduced(*(self.probe({}, x, self.lengths) for x in (self.values, reordered)))

    def _ignores_padding(self, modality: Modality) -> bool:
        """Whether the logits are the same with any tokens past the end of a text."""
        padded, lengths = self._halve_examples(modality)
        return is_reproduced(*(self.probe({}, x, lengths) for x in (self.values, padded)))

    def _halve_examples(self, modality: Modality) -> tuple[Tensors, Tensors]:
        halves = (self.lengths[modality.name] + 1) // 2
        return shorten_examples(self.values, self.lengths, modality.name, halves)

    def _match_projection(
        self, modality: Modality, source: Operation, layer: Operation
    ) -> EncoderSpec:
        """A GRU or a dense layer that reads the scaled input."""
        records, gru = self.values[modality.name], operations.parse_gru(layer)
        spec = EncoderSpec()
        if gru and modality.has_steps:
            features = operations.get_input_features(layer)
            spec = EncoderSpec(
                gru.input, gru=gru, scaling=fit_input_scaling(records, features, modality.form)
            )
        elif layer.name == "linear" and (affine := self._find_dense_layer(modality, source)):
            features = operations.get_input_features(layer)[..., affine.columns]
            is_flat = features.shape[1:] == (1, records[0].numel())
            if affine.weight in layer.parameters and is_flat:
                spec = EncoderSpec(
                    affine,
                    scaling=fit_input_scaling(records, features.reshape_as(records), modality.form),
                    flattens=True,
                    rectifies_projection=self._feeds_relu(layer),
                )
        if spec.scaling and not self.graph.has_shared_parameters(layer):
            return spec
        return EncoderSpec(unmatched=self._name_mismatch(source, layer))

    def _feeds_relu(self, layer: Operation) -> bool:
        names = (other.name for other in self.graph.list_descendants(layer))
        activation = next((name for name in names if name not in DROPOUT_FUNCTIONS), None)
        return activation in operations.RELU_FUNCTIONS

    def _match_blocks(self, modality: Modality, source: Operation, layer: Operation) -> EncoderSpec:
        records = self.values[modality.name]
        if records.dim() < 3 or not self._parse_block(layer):
            return EncoderSpec(unmatched=layer.label)
        maps = operations.get_input_maps(layer)
        observed = maps.permute(0, 3, 1, 2) if modality.form == "pixels" else maps.squeeze(1)
        if not (scaling := fit_input_scaling(records, observed, modality.form)):
            return EncoderSpec(unmatched=self._name_mismatch(source, layer))
        spec, maps, previous = EncoderSpec(scaling=scaling), to_maps(scaling.apply(records)), source
        while block := self._parse_block(layer):
            if not is_reproduced(maps, operations.get_input_maps(layer)):
                break
            maps = block.convolve(self.weights, maps)
            is_planar = block.kernel[0] > 1 or maps.shape[1] > 1
            if modality.has_steps and is_planar:
                return replace(spec, unmatched=layer.label)
            if maps.shape[1] < block.window[0] or maps.shape[2] < block.window[1]:
                block = replace(block, window=(1, 1))
            spec, maps = replace(spec, blocks=(*spec.blocks, block)), block.pool_and_rectify(maps)
            previous, (layer, *branches) = layer, self.graph.list_next_layers(layer)
            if branches:
                # A skip connection adds to the gradient that flows back into the block.
                return replace(spec, unmatched=f"the branch after {previous.label}")
        if modality.has_steps:
            spec = replace(spec, skips_padding=self._masks_padding(modality, spec.blocks))
        return self._match_block_consumer(spec, maps, layer) or replace(
            spec, unmatched=self._name_mismatch(previous, layer)
        )

    def _parse_block(self, layer: Operation) -> ConvBlockSpec | None:
        consumers = self.graph.list_next_layers(layer)
        if not consumers or self.graph.has_shared_parameters(layer):
            return None
        following = self.graph.list_between(layer, consumers[0])
        return operations.parse_conv_block(layer, following, self.weights)

    def _match_block_consumer(
        self, spec: EncoderSpec, maps: Tensor, layer: Operation
    ) -> EncoderSpec | None:
        if not spec.blocks or self.graph.has_shared_parameters(layer):
            return None
        spec = replace(spec, feature_dropout=spec.blocks[-1].dropout)
        if gru := operations.parse_gru(layer):
            is_match = is_reproduced(maps.squeeze(1), operations.get_input_features(layer))
            return replace(spec, projection=gru.input, gru=gru) if is_match else None
        if layer.name == "linear" and (affine := operations.parse_affine(layer)):
            features = operations.get_input_features(layer)
            if features.shape[:2] == (EXAMPLE_COUNT, 1):
                columns = locate_flattened_maps(maps, features[:, 0])
                if columns is not None:
                    return replace(spec, projection=replace(affine, columns=columns), flattens=True)
        return None

    def _masks_padding(self, modality: Modality, blocks: tuple[ConvBlockSpec, ...]) -> bool:
        values, lengths = self._halve_examples(modality)
        length = int(lengths[modality.name][0])
        try:
            graph = self.probe.trace(values, lengths)
        except Exception:  # The module may reject a record this short.
            return False
        layers = {name: layer for layer in graph.operations for name in layer.parameters}
        for block in blocks:
            layer = layers.get(block.affine.weight)
            if not layer or operations.get_input_maps(layer)[:, :, length:].any():
                return False
            length = block.count_outputs(length)
        return True

    def _name_mismatch(self, previous: Operation, layer: Operation) -> str:
        between = self.graph.list_between(previous, layer)
        return next((op for op in between if op.name not in _EXPECTED_BETWEEN_LAYERS), layer).label

    def _find_dense_layer(self, modality: Modality, source: Operation) -> AffineSpec | None:
        """The first dense layer that the modality reaches, if a range of its inputs depends on no
        other modality."""
        replacements, _ = self.probe.generate_examples(1)
        changed = {modality.name: replacements[modality.name]}
        unchanged = {modality.name: self.values[modality.name]}
        for layer in self.graph.list_descendants(source):
            affine = operations.parse_affine(layer) if layer.name == "linear" else None
            if not affine or len(layer.get_argument(0, "input")) != EXAMPLE_COUNT:
                continue
            try:
                reference, *probes = [
                    self.probe.capture_inputs(affine, {}, values, self.lengths)
                    for values in (self.values, self.values | changed, replacements | unchanged)
                ]
            except LookupError:  # The layer runs only in training.
                continue
            by_modality, by_others = ((p != reference).flatten(0, 1).any(0) for p in probes)
            if not by_others.any():
                return affine
            if by_modality.any():
                indices = by_modality.nonzero()
                columns = slice(int(indices[0]), int(indices[-1]) + 1)
                return None if by_others[columns].any() else replace(affine, columns=columns)
        return None


def _is_lookup_of(layer: Operation, tokens: Tensor) -> bool:
    """Whether `layer` looks up exactly `tokens`, in any arrangement, in a trainable table."""
    if layer.name != "embedding" or not isinstance(layer.args[1], ParameterName):
        return False
    return torch.equal(layer.args[0].flatten().sort().values.long(), tokens.flatten().sort().values)
