"""The shipped architectures, as plain `nn.Module`s. Other packages see only `define_model`."""

from fnmatch import fnmatchcase

from torch import nn

from fedmm_audit.config.plugins import load_plugin
from fedmm_audit.config.training import FUSIONS, ModelSettings
from fedmm_audit.data.records import Schema
from fedmm_audit.errors import InputError
from fedmm_audit.models.lenet import LeNet
from fedmm_audit.models.mlp import Mlp
from fedmm_audit.models.multimodal import Multimodal
from fedmm_audit.models.pretrained import define_pretrained
from fedmm_audit.models.recognizer import FineTunedRecognizer, Recognizer
from fedmm_audit.objects.stored_module import StoredModelSettings
from fedmm_audit.tracing.inputs import ModelDefinition

_ARCHITECTURES = {"multimodal": Multimodal, "lenet": LeNet, "mlp": Mlp}
_EXAMPLE_SAMPLES = 1000
"""A few frames of a waveform."""


def define_model(schema: Schema, settings: ModelSettings) -> ModelDefinition:
    """The initial weights come from torch's global generator."""
    definition = _define_architecture(schema, settings)
    _freeze_parameters(definition, settings.frozen)
    return definition


def _freeze_parameters(definition: ModelDefinition, patterns: tuple[str, ...]) -> None:
    parameters = dict(definition.module.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not (names := [name for name in parameters if fnmatchcase(name, pattern)]):
            raise InputError(
                f"model.frozen: {pattern!r} matches no parameter of {definition.name}. A pattern "
                f"must match a whole name, such as {next(iter(parameters), '')!r}."
            )
        for name in names:
            parameters[name].requires_grad = False


def _define_architecture(schema: Schema, settings: ModelSettings) -> ModelDefinition:
    if settings.pretrained:
        return define_pretrained(schema, settings.pretrained, settings.lora)
    if isinstance(settings, StoredModelSettings):
        return settings.define_model(schema)
    if speech := settings.speech:
        if not speech.finetune:
            return ModelDefinition(Recognizer(schema, speech), speech.name)
        module: nn.Module = FineTunedRecognizer(schema, speech)
        return ModelDefinition(module, speech.name, max_example_steps=_EXAMPLE_SAMPLES)
    if (name := settings.architecture) == "auto":
        name = "mlp" if all(modality.columns for modality in schema.modalities) else "multimodal"
    if name in _ARCHITECTURES:
        module = _ARCHITECTURES[name](schema, settings)
        is_fixed = settings.fusion in FUSIONS and not (settings.frozen or settings.checkpoint)
        return ModelDefinition(module, name, has_fixed_structure=is_fixed)
    plugin = load_plugin(name, nn.Module)(schema)
    return ModelDefinition(plugin, name, loss=getattr(plugin, "loss", None))
