"""A gate's policy: limits that a run's results must keep."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from fedmm_audit.config.base import NonNegative, Settings
from fedmm_audit.config.presets import read_yaml
from fedmm_audit.config.validation import validate_settings
from fedmm_audit.errors import InputError

LIMITS = ("min", "max", "max_over_baseline", "max_regression")


class Rule(Settings):
    name: str = ""
    """What the gate calls the rule; by default its content."""
    metric: str
    """The metric of `results.csv` that the rule bounds."""
    min: float | None = None
    """The lower limit on the metric."""
    max: float | None = None
    """The upper limit on the metric."""
    max_over_baseline: float | None = None
    """The maximum gain of a leak metric over the baseline that does not see the update."""
    max_regression: NonNegative | None = None
    """By how much the figure may be worse than in the policy's earlier run."""
    filters: dict[str, str | int | float | bool] = {}
    """Any other key of a rule is a column of `results.csv`, and lands here."""

    @model_validator(mode="before")
    @classmethod
    def _gather_filters(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if blank := [key for key in LIMITS if key in raw and raw[key] in (None, "")]:
            raise ValueError(f"the limit {blank[0]} is blank. Give it a number, or remove it")
        fields = {key: value for key, value in raw.items() if key in ("name", "metric", *LIMITS)}
        return fields | {"filters": {key: value for key, value in raw.items() if key not in fields}}

    @model_validator(mode="after")
    def _check_has_limit(self) -> Self:
        if not self.limits:
            raise ValueError(f"a rule needs one of {', '.join(LIMITS)}")
        return self

    @property
    def limits(self) -> dict[str, float]:
        return {key: value for key in LIMITS if (value := getattr(self, key)) is not None}

    @property
    def bounds_epsilon(self) -> bool:
        return self.metric == "epsilon" and self.limits.keys() != {"min"}

    @property
    def title(self) -> str:
        parts = self.filters | {"metric": self.metric} | self.limits
        return self.name or ", ".join(f"{key}: {value}" for key, value in parts.items())


class Policy(Settings):
    baseline: Path | None = None
    """An earlier run's directory, for `max_regression`."""
    rules: Annotated[tuple[Rule, ...], Field(min_length=1)]
    """Limits, all of which must hold."""


def load_policy(path: Path) -> Policy:
    try:
        policy = validate_settings(Policy, read_yaml(path.expanduser()))
    except InputError as error:
        raise InputError(f"gate={path}: {error}") from None
    if policy.baseline is None and any("max_regression" in rule.limits for rule in policy.rules):
        raise InputError(f"gate={path}: max_regression needs `baseline:`, an earlier run's folder.")
    return policy
