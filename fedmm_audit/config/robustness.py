"""Settings of data corruption and poisoning."""

from typing import Literal

from pydantic import NonNegativeInt

from fedmm_audit.config.base import ComponentConfig, Positive, Settings, Share, ShareBelowOne


class NoiseSettings(Settings):
    missing_modality: Share = 0.0
    """The probability that a modality is missing."""
    missing_per: Literal["client", "record"] = "client"
    """Whether a client loses a modality for all its records, or each record by itself."""
    missing_label: Share = 0.0
    """The probability that a record has no label, and so is not trained on, except by MOCA."""
    label_error: Share = 0.0
    """The probability that a label is replaced by another."""
    sparsity: ShareBelowOne = 0.4
    """The share of confusions between two classes that a client never makes."""


class PoisoningSettings(ComponentConfig):
    name: Literal["label_flip", "scale", "sign_flip", "hidden", "backdoor"]
    """What malicious clients do to their data or their update."""
    fraction: Share = 0.2
    """The share of clients that are malicious."""
    strength: Positive | None = None
    """The factor on the update; for `hidden`, how many deviations it lies from the mean."""
    modality: str | NonNegativeInt = 0
    """Where a backdoor's trigger sits, by name or by position from 0."""
    target: str | NonNegativeInt = 0
    """The backdoor's target class, by name or by position from 0."""

    @property
    def factor(self) -> float:
        defaults = {
            "label_flip": 1.0,
            "scale": 10.0,
            "sign_flip": 10.0,
            "hidden": 1.5,
            "backdoor": 1.0,
        }
        return self.strength or defaults[self.name]
