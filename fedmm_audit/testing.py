"""One assertion for a test suite."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from fedmm_audit.api import AuditResult, audit


def assert_passes(
    scenario: str | Path | Mapping[str, Any],
    policy: str | Path,
    overrides: Mapping[str, Any] | None = None,
    **objects: Any,
) -> AuditResult:
    """Run a scenario against a policy. A failed or inconclusive rule raises `AssertionError`.

    The run's folder is a new temporary one, unless `overrides` names `out`. `objects` are
    `audit`'s keywords, such as `model`.
    """
    __tracebackhide__ = True
    settings = dict(overrides or {}) | {"gate": policy}
    result = audit(
        scenario, settings | {"out": settings.get("out") or mkdtemp(prefix="audit-")}, **objects
    )
    if result.exit_status:
        raise AssertionError(f"{result.gate_summary}\nReport: {result.report}")
    return result
