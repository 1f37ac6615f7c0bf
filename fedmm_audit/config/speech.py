"""Settings of speech recognition, and of MOCA, which also trains it on unlabelled clips."""

from typing import Literal, Self

from pydantic import model_validator

from fedmm_audit.config.base import ComponentConfig, Count, CountOrShare, Settings, as_count


class SpeechSettings(ComponentConfig):
    name: str = "facebook/wav2vec2-base-960h"
    """A `transformers` CTC model that reads waveforms, by hub name or directory."""
    head: Literal["fresh", "pretrained"] = "fresh"
    """Start the CTC head from random weights, or from the model's own."""
    layers: Count | None = None
    """Keep only the encoder's first layers; by default all. A fresh head often reads middle ones
    better, on speech unlike the model's own."""
    finetune: bool = False
    """Also train the encoder, all but its convolutions. Otherwise its features are cached."""

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if self.layers and self.head == "pretrained":
            raise ValueError("the pretrained head reads the last layer, so it needs layers=null")
        return self


class MocaSettings(Settings):
    supervised_rounds: CountOrShare = 0.5
    """The rounds before the relabelling: a count, or a share of `train.rounds`."""
    hypotheses: Count = 10
    """How many of an unlabelled clip's likeliest transcripts are kept."""
    beam: Count = 32
    """How many prefixes the search for them keeps at each frame."""
    draws: Count = 10
    """How many are drawn from those, once and with replacement."""
    sampling: Literal["probability", "uniform"] = "probability"
    """Draw each hypothesis by its probability among those kept, or all alike."""
    weight: Literal["clip", "draw"] = "clip"
    """What weighs as much as a labelled clip: all of a clip's draws together, or each draw."""
    curriculum: Literal["rate", "rate_and_uncertainty", "none"] = "rate"
    """What makes a clip hard. After the relabelling, clients train from easy to hard."""
    reverse: bool = False
    """Train from hard to easy instead."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.hypotheses > self.beam:
            raise ValueError(f"a beam of {self.beam} cannot give {self.hypotheses} hypotheses")
        if self.reverse and self.curriculum == "none":
            raise ValueError("reverse needs a curriculum")
        return self

    def relabels_after(self, rounds: int) -> int:
        return as_count(self.supervised_rounds, rounds)
