"""The interface of every attack, built in or plug-in."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from fedmm_audit.config.base import ComponentConfig, Count
from fedmm_audit.config.victims import Bands
from fedmm_audit.errors import RunError
from fedmm_audit.limitations import Cause, Limitations, limit_if
from fedmm_audit.protocols import Observation, ProgressCallback

Goal = Literal["reconstruction", "membership", "attribute", "transcript", "canary"]


@dataclass(frozen=True)
class ThreatRequirements:
    """What an attack must be able to see or do. A set-up that rules it out is rejected."""

    reads_uploads: bool = False
    """Otherwise it sees only the released model."""
    malicious_server: bool = False
    """It chooses the model that clients receive."""
    silences_cohort: bool = False
    """In a sum, it sends every client but the victim a model of zeros."""
    defense_oracle: bool = False
    """It calls the defenses to learn their inverses, and the auditor tests what it learned."""
    shadow_models: bool = False
    """It trains as many models on the candidates as its setting `shadows` says."""
    auxiliary_records: bool = False
    """Attacks that replay a round get them in any case."""
    labels: Literal["any", "classes", "transcripts"] = "any"


class Attack(ComponentConfig):
    """Annotated class attributes are its settings. Its goal is reconstruction, unless it derives
    from the base class of another goal."""

    name: str = ""
    label: str = ""
    """The name in the results; by default that of the preset."""
    bands: Bands | None = None
    """Attack at most this many of the victims in each band, and none in other bands."""
    max_guesses: Count = 16
    """The maximum number of records reconstructed from one upload."""
    models_defense: bool = False
    """Whether its failure against a defense should count as a finding of no leak."""

    goal: ClassVar[Goal] = "reconstruction"
    requirements: ClassVar[ThreatRequirements] = ThreatRequirements(
        reads_uploads=True, labels="classes"
    )
    description: ClassVar[str] = "is your own, and is given the same"
    """Completes "The attack NAME ..." in the report's threat model."""
    output_version: ClassVar[int] = 0
    """Incremented whenever a built-in attack's outputs change, which invalidates stored baselines.
    Plug-ins are versioned by their source instead."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if cls.goal not in ("membership", "canary") and not cls.requirements.reads_uploads:
            raise TypeError(f"{cls.__name__}.requirements needs reads_uploads=True for {cls.goal}")

    @classmethod
    def get_declaration(cls) -> dict[str, Any]:
        """What a stored run keeps of the class, since a report imports no plug-in."""
        return {"goal": cls.goal, "description": cls.description} | asdict(cls.requirements)

    def fit_priors(
        self, schema: Any, aux: Any, report_progress: ProgressCallback
    ) -> dict[str, Any]:
        """Learn from auxiliary records, once for all victims. May use torch's global generator."""
        return {}

    def run_attack(self, observation: Any, knowledge: Any, rng: np.random.Generator) -> Any:
        """The predictions. `goal` determines their type, and that of both inputs."""
        return self.reconstruct(observation, knowledge, rng)

    def reconstruct(self, observation: Observation, known: Any, rng: np.random.Generator) -> Any:
        """For each upload and modality, a row for each guessed record; for text, the tokens."""
        raise NotImplementedError(f"{self.name} has no run_attack or reconstruct method")

    def forge_model(self, schema: Any, settings: Any, aux: Any) -> Any:
        """The model that a malicious server substitutes for the run's, or None."""
        return None

    def forge_state(self, state: Any, model: Any) -> Any:
        """The state that the attacked round starts from."""
        return state

    @property
    def skips_output_layer(self) -> bool:
        """Whether it recovers inputs without that layer's gradient, which FedGen perturbs."""
        return False

    @property
    def shadow_model_count(self) -> int:
        return getattr(self, "shadows", 8) if self.requirements.shadow_models else 0

    def check_shape(self, name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
        """Return one of its outputs as an array."""
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        if array.shape != shape:
            raise RunError(f"{self.name}: {name} must have shape {shape}, not {array.shape}.")
        return array

    def check_defense_model(self, is_defended: bool) -> Limitations:
        return limit_if(is_defended and not self.models_defense, Cause.DEFENSE_IGNORED)


class InferenceAttack(Attack):
    """Reconstructs nothing, so these two are no settings."""

    bands: ClassVar[None] = None  # type: ignore[misc]
    max_guesses: ClassVar[int] = 0  # type: ignore[misc]


class MembershipAttack(InferenceAttack):
    """Maps a `MembershipObservation` and `MembershipKnowledge` to a score for each candidate."""

    goal = "membership"
    requirements = ThreatRequirements()


class AttributeAttack(InferenceAttack):
    """Maps a `ProbeObservation` and `ShadowClients` to scores for each attribute and victim."""

    goal = "attribute"
    shadows: Annotated[int, Field(ge=8)] = 64
    """Shadow clients that the attacker trains in each attacked round."""
    max_victims: Count = 256
    """The maximum number of clients attacked."""


class TranscriptAttack(InferenceAttack):
    """Maps a `ProbeObservation` and `ShadowClips` to a set of words for each upload."""

    goal = "transcript"
    requirements = ThreatRequirements(reads_uploads=True, labels="transcripts")
    shadows: Annotated[int, Field(ge=8)] = 256
    """Uploads that the attacker makes from auxiliary clips, for each round and kind of clip."""
    clips: Count = 32
    """The maximum number of clips of each kind attacked at each client."""
    max_victims: Count = 32
    """The maximum number of clients attacked."""
