"""The registry of built-in attacks and defenses, which a class joins by being defined."""

from collections import defaultdict
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

from fedmm_audit.config.base import ComponentConfig
from fedmm_audit.config.presets import Kind

_REGISTRY: dict[str, dict[str, Any]] = defaultdict(dict)


class BuiltIn(ComponentConfig):
    """A subclass is registered under its default `name`, unless it only inherits that."""

    kind: ClassVar[Kind]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if (name := cls.model_fields["name"].default) and isinstance(name, str):
            _REGISTRY[cls.kind].setdefault(name, cls)

    @classmethod
    def get_classes(cls) -> dict[str, type[Self]]:
        """All registered classes of this one's `kind`, by name."""
        return _REGISTRY[cls.kind]


def lazy_method(function_name: str) -> Callable[..., Any]:
    """A method that imports its implementation when called, so that validation loads no torch."""
    return lambda *arguments: resolve_name(f"fedmm_audit.{function_name}")(*arguments)
