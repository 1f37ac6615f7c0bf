"""The built-in attacks: their settings, requirements and descriptions."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from fedmm_audit.config.attack_interface import (
    Attack,
    AttributeAttack,
    InferenceAttack,
    MembershipAttack,
    ThreatRequirements,
    TranscriptAttack,
)
from fedmm_audit.config.base import Count, NonNegative, Positive
from fedmm_audit.config.registry import BuiltIn, lazy_method

MIN_CANARIES = 100


class BuiltInAttack(BuiltIn, Attack):
    kind = "attacks"
    output_version = 1
    name: str = ""
    models_defense: ClassVar[bool] = True  # type: ignore[misc]


class MatchingAttack(BuiltInAttack):
    name: str = "matching"
    """Gradient matching that ignores the defense; `dlg` and its variants are presets of it."""
    description = "ignores the defense"
    models_defense: ClassVar[bool] = False  # type: ignore[misc]
    run_attack = lazy_method("attacks.reconstruction.matching:match_gradients")

    distance: Literal["squared", "cosine"] = "squared"
    """The distance between the dummy inputs' update and the upload."""
    optimizer: Literal["lbfgs", "adam", "signed_adam"] = "lbfgs"
    """The optimizer that minimizes that distance."""
    labels: Literal["searched", "read"] = "searched"
    """Search for soft labels with the inputs, or read the labels off the gradient first."""
    steps: Count = 6000
    """The maximum number of iterations."""
    restarts: Count = 1
    """Searches from different starts; the one with the lowest loss is kept."""
    patience: Count = 60
    """L-BFGS stops after this many iterations that do not lower the loss by 1%."""
    step_size: Positive = 0.1
    """Adam's learning rate."""
    decay: bool = False
    """Adam's rate falls to a tenth after 3/8, 5/8 and 7/8 of the steps."""
    boxed: bool = False
    """Adam keeps pixels between 0 and 1."""
    standardized: bool = False
    """Search for pixels in units of each channel's deviation in the auxiliary records."""
    total_variation: NonNegative = 0.0
    """The weight of the mean difference between neighbours, in images and signals."""

    @model_validator(mode="after")
    def _check_optimizer(self) -> MatchingAttack:
        if self.optimizer == "lbfgs" and (self.boxed or self.decay):
            raise ValueError("boxed and decay need the optimizer adam or signed_adam")
        return self


class AdaptiveAttack(BuiltInAttack):
    name: str = "adaptive"
    """Reconstruction that knows the defense, and solves or searches through it."""
    output_version = 2
    description = "also knows the defense and its settings"
    requirements = replace(Attack.requirements, defense_oracle=True)
    fit_priors = lazy_method("attacks.reconstruction.adaptive:fit_denoisers")
    run_attack = lazy_method("attacks.reconstruction.adaptive:reconstruct_uploads")

    steps: Count | None = None
    """Steps of the search for each modality's inputs. By default 140 for images behind
    pooled convolutions, which converge sooner, and otherwise 300."""
    prior_steps: NonNegativeInt = 1400
    """Steps of training a denoiser on auxiliary data; 0 does without one."""
    matching_steps: Count | None = None
    """Steps of matching images to the whole gradient at the end. By default there are some only
    where the search has little or nothing to work on, as in LeNet."""

    @property
    def skips_output_layer(self) -> bool:
        return not self.matching_steps


class InconsistentModelsAttack(AdaptiveAttack):
    name: str = "inconsistent_models"
    """The server sends the rest of a sum a dead model, and so isolates the victim's update."""
    description = "sends the victim a model of its choice, and the other clients zeros"
    requirements = replace(AdaptiveAttack.requirements, malicious_server=True, silences_cohort=True)
    forge_state = lazy_method("attacks.reconstruction.isolation:forge_state")
    run_attack = lazy_method("attacks.reconstruction.isolation:reconstruct_isolated_uploads")

    sends: Literal["initial", "current"] = "initial"
    """The weights that the victim gets. The run's first ones leak more than trained ones."""


class ImprintAttack(BuiltInAttack):
    name: str = "imprint"
    """The server adds a layer whose gradient holds whole records."""
    description = "sends every client a model with a layer of its own design"
    requirements = replace(Attack.requirements, malicious_server=True, defense_oracle=True)
    skips_output_layer: ClassVar[bool] = True
    forge_model = lazy_method("attacks.reconstruction.imprint:forge_model")
    forge_state = lazy_method("attacks.reconstruction.imprint:forge_state")
    run_attack = lazy_method("attacks.reconstruction.imprint:extract_records")

    bins: Count = 1024
    """Rows of the imprint layer; fewer where they would hold over four million weights."""
    max_guesses: Count = 512
    """The maximum number of records extracted from one upload."""


class LossAttack(BuiltInAttack, MembershipAttack):
    name: str = "loss"
    """Membership from the released model's confidence in a candidate's label."""
    description = "asks the released model about each candidate, and ignores the defense"
    models_defense: ClassVar[bool] = False  # type: ignore[misc]
    run_attack = lazy_method("attacks.inference.from_model:run_loss")


class ShadowModelAttack(BuiltInAttack, MembershipAttack):
    description = (
        "asks the released model, and trains shadow models on the candidates under the defense"
    )
    requirements = ThreatRequirements(shadow_models=True)

    shadows: Annotated[int, Field(ge=4, multiple_of=2)] = 8
    """Models that the attacker trains as the federation does. Each candidate is in half."""
    online: bool = True
    """Also use the shadows that were trained on the candidate."""


class LiraAttack(ShadowModelAttack):
    name: str = "lira"
    """Membership from a likelihood ratio over shadow models."""
    run_attack = lazy_method("attacks.inference.from_model:run_lira")


class RmiaAttack(ShadowModelAttack):
    name: str = "rmia"
    """Membership from a candidate's ratio to shadow models, ranked among public records."""
    requirements = ThreatRequirements(shadow_models=True, auxiliary_records=True)
    run_attack = lazy_method("attacks.inference.from_model:run_rmia")

    gamma: Positive = 1.0
    """By what factor a candidate must beat a public record."""


class FedMiaAttack(BuiltInAttack, MembershipAttack):
    name: str = "fedmia"
    """Membership from how a candidate's gradient points along the uploads."""
    description = "reads every round's uploads, and knows which client would hold each candidate"
    requirements = ThreatRequirements(reads_uploads=True)
    run_attack = lazy_method("attacks.inference.from_uploads:run_fedmia")

    whiten: bool = True
    """Upweight the entries that few updates change."""
    unmix: bool = True
    """Fit all of an upload's possible records at once. With neither, this is the paper's attack."""


class RidgeAttributeAttack(BuiltInAttack, AttributeAttack):
    name: str = "attribute"
    """Infers clients' attributes and label distributions from their updates."""
    description = "trains shadow clients under the defense, on auxiliary records with attributes"
    run_attack = lazy_method("attacks.inference.attributes:infer_attributes")


class RidgeTranscriptAttack(BuiltInAttack, TranscriptAttack):
    name: str = "transcript"
    """Recovers the words of a labelled or unlabelled clip from the update of a client that
    trains a speech recognizer on that clip alone."""
    description = "learns from uploads made of auxiliary clips, with and without the defense"
    run_attack = lazy_method("attacks.inference.transcripts:infer_words")


class CanaryAttack(BuiltInAttack, InferenceAttack):
    name: str = "dp_audit"
    """Inserts canaries to measure a lower bound on epsilon."""
    goal = "canary"
    description = ""
    requirements = ThreatRequirements()

    canaries: Annotated[int, Field(ge=MIN_CANARIES)] = 50_000
    """The number of canary records, subjects or clients, each included with probability 0.5."""
    max_uploads: Count = 100_000
    """Canary clients and subjects cost more than records, so their number times their rounds stays
    below this. An upload under secure aggregation counts as 20."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.99
    """The minimum probability that a correct mechanism passes every check."""
    epsilon: Positive | None = None
    """What your own defense claims for a client, against the server, over all rounds."""
    delta: Annotated[float, Field(ge=0, lt=1)] = 1e-5
    """The delta of that claim, and of the bound on a run that claims nothing."""
    curve: Literal["gaussian", "laplace"] | None = None
    """The noise that your own defense adds. Without it, only the bound that assumes nothing
    is tested."""
    clip: Positive | None = None
    """The norm to which your own defense clips: L2 under `gaussian`, L1 under `laplace`."""

    @model_validator(mode="after")
    def _check_claim(self) -> Self:
        if self.epsilon is None and (self.curve or self.clip):
            raise ValueError("curve and clip describe a claim, so give its epsilon too")
        if self.curve == "gaussian" and self.delta == 0:
            raise ValueError("Gaussian noise has no finite epsilon at a delta of 0")
        return self
