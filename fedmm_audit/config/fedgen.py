"""FedGen's settings."""

from typing import Annotated, Literal

from pydantic import Field

from fedmm_audit.config.base import Count, NonNegative, Positive, Settings, Share


class FedGenSettings(Settings):
    weight: NonNegative = 1.0
    """The weight of the generated features' loss in each local step."""
    decay: Share = 1.0
    """That weight is multiplied by this each round."""
    samples: Annotated[int, Field(ge=2)] = 32
    """Features generated for each step, a client's or the server's."""
    teachers: Literal["mean", "by_label"] = "mean"
    """The generator must satisfy the mean of the heads' logits, as in the paper, or each head as
    far as its client holds the label, as in the authors' code."""
    diversity: NonNegative = 1.0
    """The weight of the loss that keeps the generated features apart."""
    steps: Count = 50
    """The server's Adam steps on the generator in each round."""
    lr: Positive = 3e-4
    """Their learning rate."""
    weight_decay: NonNegative = 0.01
    """Their L2 penalty. Without it, features grow until no head can mistake them."""
    noise: Count = 32
    """The width of the generator's random input."""
    hidden: Count = 256
    """The width of its hidden layer."""
    count_budget: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Under differential privacy, the share of epsilon and of delta that label counts spend."""
