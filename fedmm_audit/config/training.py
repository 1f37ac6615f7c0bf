"""The model and how the federation trains it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedmm_audit.config.base import (
    AbsolutePath,
    ComponentConfig,
    Count,
    CountOrShare,
    NonNegative,
    Positive,
    Settings,
    Share,
    ShareBelowOne,
)
from fedmm_audit.config.fedgen import FedGenSettings
from fedmm_audit.config.speech import MocaSettings, SpeechSettings


def _unwrap_name(value: Any) -> Any:
    return value["name"] if isinstance(value, dict) and set(value) == {"name"} else value


Named = BeforeValidator(_unwrap_name)
Names = Annotated[tuple[str, ...], BeforeValidator(lambda x: (x,) if isinstance(x, str) else x)]
Optimizer = Literal[
    "fedsgd", "fedavg", "fedprox", "fedrs", "fedopt", "scaffold", "fedgen", "centralized"
]
ARCHITECTURES = ("multimodal", "lenet", "mlp", "auto")
PYTHON_MODULE = "PythonModule"
"""Stands in the settings for a module that is passed as an object."""
FUSIONS = ("attention", "concat")


class LoraSettings(Settings):
    rank: Count = 8
    """The rank of each adapter."""
    target_modules: Names = ()
    """The layers that get adapters; by default `peft`'s, or else attention's query and value."""
    alpha: Count = 8
    """An adapter's output is scaled by `alpha / rank`."""
    dropout: ShareBelowOne = 0.0
    """On an adapter's input."""


class ModelSettings(Settings):
    architecture: Annotated[str, Named] = "multimodal"
    """Or `lenet`, the DLG paper's network; `mlp`; or a `torch.nn.Module` as `module:Class`. Of the
    settings of layers below, those read only `widths`. A manifest's default is `auto`: `mlp` for a
    table alone, and otherwise `multimodal`."""
    pretrained: str | None = None
    """In place of `architecture`, a `transformers` text or image model by hub name or directory.
    It gets a new head, and its own tokenizer or image processor reads the data."""
    lora: LoraSettings | None = None
    """Train only LoRA adapters and the head of `pretrained`; `{}` has the defaults."""
    frozen: Names = ()
    """Glob patterns of the names of parameters that are neither trained nor uploaded."""
    checkpoint: AbsolutePath | None = None
    """Weights that the module starts from."""
    buffers: Literal["upload", "local"] = "upload"
    """Whether clients upload the buffers that training writes, such as BatchNorm's statistics."""
    fusion: Annotated[str, Named] = "attention"
    """`attention`, `concat`, or a `torch.nn.Module` as `module:Class`."""
    dropout: ShareBelowOne = 0.1
    """The probability of dropping a unit in training."""
    hidden: Count = 128
    """The width of each encoder's output."""
    filters: Annotated[tuple[Count, ...], Field(min_length=1)] = (32, 64, 128)
    """Channels of the convolutions that read signals and audio."""
    image_filters: Annotated[tuple[Count, ...], Field(min_length=1)] = (16, 32)
    """Channels of the convolutions that read pixels."""
    embedding: Count = 32
    """The width of a token's embedding."""
    heads: Count = 6
    """Attention heads in the fusion."""
    widths: tuple[Count, ...] = (100, 100)
    """The hidden layers of `mlp`."""
    speech: SpeechSettings | None = None
    """Recognize speech with this pretrained model, instead of all of the above."""


class AggregatorSettings(ComponentConfig):
    name: Literal["mean", "median", "trimmed_mean", "krum", "norm_bound"] = "mean"
    """How the server combines a cohort's updates."""
    suspects: Annotated[float, Field(ge=0, lt=0.5)] = 0.3
    """The share of a cohort that `trimmed_mean` drops at each end, and that `krum` leaves out."""
    bound: Positive | None = None
    """The norm to which `norm_bound` clips updates; by default the cohort's median."""


class TrainSettings(Settings):
    optimizer: Annotated[Optimizer, Named] = "fedopt"
    """The federated algorithm; `centralized` trains on the pooled records instead."""
    sharing: Literal["full", "head"] = "full"
    """Whether all weights are shared, or only the last layer, while each client keeps a local
    backbone."""
    aggregator: AggregatorSettings = AggregatorSettings()
    """The mean, or a rule that resists malicious updates."""
    rounds: Count = 200
    """How many rounds the federation trains."""
    clients_per_round: CountOrShare = 0.1
    """A count, or a share written with a decimal point. A larger count means all clients."""
    client_dropout: ShareBelowOne = 0.0
    """The probability that a chosen client drops out before it uploads."""
    weighting: Literal["size", "sqrt", "uniform"] = "size"
    """How a client's weight in the mean follows from its number of records."""
    epochs: Count = 1
    """A client's passes over its records in one round."""
    local_steps: Count | None = None
    """In place of `epochs`, every client's number of steps, over as many passes as that takes."""
    batch_size: Count = 16
    """Records in one local step."""
    local_optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The clients' optimizer, as in `torch.optim`, with a fresh state each round."""
    lr: Positive = 0.05
    """The clients' learning rate. Adam usually needs 0.001 or less."""
    momentum: ShareBelowOne = 0.9
    """The momentum of the clients' SGD, reset each round."""
    adam_betas: Annotated[tuple[ShareBelowOne, ...], Field(min_length=2, max_length=2)] = (
        0.9,
        0.999,
    )
    """`betas` of the clients' Adam or AdamW."""
    adam_eps: Positive = 1e-8
    """`eps` of the clients' Adam or AdamW."""
    weight_decay: NonNegative = 1e-5
    """The clients' L2 penalty, or AdamW's decoupled weight decay."""
    max_grad_norm: Positive | None = 10.0
    """Clients clip each batch's gradient to this norm."""
    server_optimizer: Literal["momentum", "adam"] = "momentum"
    """FedOpt's step on the mean update."""
    server_lr: Positive = 0.5
    """FedOpt's learning rate on the mean update."""
    server_momentum: ShareBelowOne = 0.9
    """FedOpt's momentum, or Adam's first beta."""
    server_epsilon: Positive = 1e-5
    """Added to Adam's divisor, so that mean updates below this size stay small."""
    mu: NonNegative = 0.01
    """FedProx's pull towards the broadcast weights."""
    absent_scale: Share = 0.9
    """FedRS's factor on the logits of classes that a client lacks."""
    fedgen: FedGenSettings = FedGenSettings()
    """FedGen's generator, and how much clients train on what it generates."""
    moca: MocaSettings | None = None
    """Also train a speech recognizer on its unlabelled clips; `{}` has the defaults."""
    evaluations: Count = 20
    """How many checkpoints, evenly spaced, are evaluated."""

    @property
    def uses_adam(self) -> bool:
        return self.local_optimizer != "sgd"

    def linearize(self) -> Self:
        """Return settings whose update is linear in the gradients: plain SGD replaces Adam."""
        if not self.uses_adam:
            return self
        return self.model_copy(update={"local_optimizer": "sgd", "momentum": 0.0})

    @model_validator(mode="after")
    def _check_local_optimizer(self) -> Self:
        linear_terms = {"scaffold": "control variates", "fedgen": "generated term"}
        if self.uses_adam and self.optimizer in linear_terms:
            raise ValueError(
                f"train.optimizer={self.optimizer} needs train.local_optimizer=sgd, not "
                f"{self.local_optimizer}: its {linear_terms[self.optimizer]} can only be "
                "separated from an update that is linear in the gradients"
            )
        return self
