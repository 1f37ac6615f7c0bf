"""The settings of one training run, and of its observer."""

from typing import Literal

from fedmm_audit.config.base import ComponentConfig, Settings
from fedmm_audit.config.captured import CapturedSettings
from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.robustness import NoiseSettings, PoisoningSettings
from fedmm_audit.config.training import ModelSettings, TrainSettings


class ExperimentConfig(Settings):
    """Everything that a variant may change."""

    data: DataSettings = DataSettings()
    """A dataset's name, a manifest's path, or a mapping with `name` and options."""
    model: ModelSettings = ModelSettings()
    """The model that is trained."""
    train: TrainSettings = TrainSettings()
    """How clients and the server train it."""
    defense: tuple[ComponentConfig, ...] = ()
    """One defense, or a list that is applied in order."""
    noise: NoiseSettings = NoiseSettings()
    """Missing modalities, missing labels and wrong labels at the clients."""
    poisoning: PoisoningSettings | None = None
    """Clients that misbehave; by default none."""
    observer: Literal["server", "aggregate", "model", "malicious_server"] = "server"
    """Who attacks: the server, someone who sees only sums, someone with the released weights, or
    a server that also chooses what clients get."""
    membership: Literal["record", "client", "subject"] | None = None
    """The unit that is randomly included in training or held out. Membership attacks default to
    `record`."""

    captured: CapturedSettings | None = None
    """Attack updates that real clients saved, and train nothing."""

    def without_defense(self) -> ExperimentConfig:
        """The control: the same set-up with no defense, and each update observable."""
        observer = self.observer if self.observer == "malicious_server" else "server"
        captured = self.captured
        if captured and self.defense:
            captured = captured.model_copy(update={"simulated": True})
        return self.model_copy(update={"defense": (), "observer": observer, "captured": captured})
