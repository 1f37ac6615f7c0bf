"""Validation of rules, and selection of the result rows that they apply to."""

from collections.abc import Iterable

import pandas as pd

from fedmm_audit.config.policy import LIMITS, Policy, Rule
from fedmm_audit.errors import InputError, suggest
from fedmm_audit.reporting.run import RESULT_COLUMNS
from fedmm_audit.reporting.summary import Configuration
from fedmm_audit.scoring.costs import COST_METRICS
from fedmm_audit.scoring.mechanism_checks import AUDIT_METRICS
from fedmm_audit.scoring.verdicts import SCALES

_METRICS = {*SCALES, *COST_METRICS, *AUDIT_METRICS}


def validate_rules(policy: Policy, variants: Iterable[str], swept: Iterable[str]) -> None:
    """Raise `InputError` for unknown metrics, columns or variants, before any training."""
    # A control that the run will add is named after its variant.
    labels = {name for label in variants for name in (label, f"{label} (undefended)")}
    columns = {"variant", *swept, *RESULT_COLUMNS}
    for rule in policy.rules:
        message = None
        if rule.metric not in _METRICS:
            message = f"there is no metric {rule.metric!r}. {suggest(rule.metric, _METRICS)}"
        elif unknown := sorted(rule.filters.keys() - columns):
            choices = suggest(unknown[0], {*columns, *LIMITS})
            message = f"{unknown[0]} is no limit and no column. {choices}"
        elif (label := str(rule.filters.get("variant", "none"))) not in labels:
            message = f"there is no variant {label!r}. {suggest(label, labels)}"
        elif "max_over_baseline" in rule.limits and rule.metric not in SCALES:
            message = "max_over_baseline applies to leaks alone."
        if message:
            raise InputError(f"In the rule ({rule.title}), {message}")


def select_matching_rows(
    rule: Rule, results: pd.DataFrame, allow_empty: bool = False
) -> pd.DataFrame:
    rows = results
    for column, expected in ({"metric": rule.metric} | rule.filters).items():
        is_match = (
            rows[column]
            .map(lambda cell, expected=expected: _values_equal(cell, expected))
            .astype(bool)
        )
        # A worst-case slice matches every round.
        kept = rows[is_match | (rows["worst_case"].eq(True) & (column == "round"))]
        if kept.empty and not allow_empty:
            present = sorted(set(map(str, rows[column].dropna())))
            raise InputError(
                f"The rule ({rule.title}) matches no row: where the rest fits, {column} is "
                f"{', '.join(present) or 'empty'}."
            )
        rows = kept
    if rule.metric == "auc" and rows["attack"].isna().nunique() > 1:
        # The task's AUC should be high, and an attack's low.
        rows = rows[rows["attack"].isna() == ("min" in rule.limits)]
    return rows


def rule_applies_to(rule: Rule, config: Configuration) -> bool:
    """Whether `rule` applies to `config`, with or without a matching row."""
    identity = {"variant": config.variant, "configuration": config.name} | config.swept
    return all(
        key in identity and _values_equal(identity[key], expected)
        for key, expected in rule.filters.items()
        if key in identity or key not in RESULT_COLUMNS
    )


def _values_equal(cell: object, expected: object) -> bool:
    """Also compare as strings, since YAML may parse a band as a number."""
    return cell == expected or str(cell) == str(expected)
