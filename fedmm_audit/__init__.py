"""Audit the privacy and robustness of federated multimodal learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedmm_audit.version import __version__ as __version__

if TYPE_CHECKING:
    from fedmm_audit.api import AuditResult, audit, audit_update
    from fedmm_audit.config.attack_interface import (
        Attack,
        AttributeAttack,
        MembershipAttack,
        ThreatRequirements,
        TranscriptAttack,
    )
    from fedmm_audit.config.defense_interface import Defense
    from fedmm_audit.errors import InputError, RunError

__all__ = [
    "Attack",
    "AttributeAttack",
    "AuditResult",
    "Defense",
    "InputError",
    "MembershipAttack",
    "RunError",
    "ThreatRequirements",
    "TranscriptAttack",
    "audit",
    "audit_update",
]

_MODULES = ("errors", "config.attack_interface", "config.defense_interface", "api")


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` loads no numerical library.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
