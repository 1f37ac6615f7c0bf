"""Descriptions of variants that upload more than an update, or only the classifier head."""

from collections.abc import Iterator
from math import isfinite

from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names


def _filter_by_train_setting(summary: RunSummary, key: str, value: str) -> list[Configuration]:
    return [
        config for config in summary.configurations if config.settings["train"].get(key) == value
    ]


def describe_exchange(summary: RunSummary) -> Iterator[str]:
    fedgen = _filter_by_train_setting(summary, "optimizer", "fedgen")
    noised = [config for config in fedgen if any(isfinite(row.value) for row in config.epsilons)]
    if unnoised := [config for config in fedgen if config not in noised]:
        yield f"In {format_names(unnoised)}, each client tells the server its exact label counts."
    if noised:
        yield (
            f"In {format_names(noised)}, each client's label counts are noised, and ε covers them."
        )
    if head_only := _filter_by_train_setting(summary, "sharing", "head"):
        yield (
            f"In {format_names(head_only)}, only the last layer is uploaded, and a score is the "
            "mean over the clients' own models."
            + " No attack on uploads models the backbone that a client keeps, so a failure there "
            "stays undecided." * summary.attacked
        )


def describe_exchange_knowledge(summary: RunSummary) -> Iterator[str]:
    """The attacker's additional knowledge, for the threat model."""
    if fedgen := _filter_by_train_setting(summary, "optimizer", "fedgen"):
        yield (
            f"In {format_names(fedgen)}, also the label counts that each client sends, and the "
            "generator, but not the features that a client draws from it."
        )
    if head_only := _filter_by_train_setting(summary, "sharing", "head"):
        yield (
            f"In {format_names(head_only)}, only the last layer's update, and the backbone from "
            "which all clients started. No single model is released there, so an attack on the "
            "model asks that of the client who would hold the record. The server cannot, and "
            "dp_fedavg's ε does not cover it."
        )
