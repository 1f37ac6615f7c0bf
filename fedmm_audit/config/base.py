"""Base classes and field types for settings."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fedmm_audit.config.merging import as_component

Share = Annotated[float, Field(ge=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


def make_absolute(path: str | Path) -> Path:
    """Saved settings must work from any directory. Unlike pathlib, this never raises on `~`."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


AbsolutePath = Annotated[Path, AfterValidator(make_absolute)]


def _count_or_share(value: Any) -> int | float:
    # `1` is one client and `1.0` is all of them, so the spelling must decide the type.
    text = str(value)
    if text.isdecimal() and int(text) >= 1:
        return int(text)
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise ValueError("it must be a whole number from 1, or a share above 0 and up to 1.0")


CountOrShare = Annotated[int | float, BeforeValidator(_count_or_share)]


def as_count(value: int | float, total: int) -> int:
    """A count, or a share of `whole` rounded down, as a count from 1 to `whole`."""
    return min(total, value if isinstance(value, int) else max(1, int(value * total + 1e-9)))


class Settings(BaseModel):
    """Immutable, validated settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def plain(self) -> dict[str, Any]:
        """The settings as JSON values, with those of subclasses."""
        return self.model_dump(mode="json", serialize_as_any=True)


class ComponentConfig(Settings):
    """Settings chosen by name. A bare string is short for `{name: ...}`."""

    name: str
    """The name of a preset, of a built-in part, or of your own class as `module:Class`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_name(cls, value: Any) -> Any:
        return as_component(value)
