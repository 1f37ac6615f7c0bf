"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType

from fedmm_audit.errors import InputError


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs the {module} package. "
            f'In a clone of fedmm-audit, run: pip install ".[{extra}]"'
        ) from None
