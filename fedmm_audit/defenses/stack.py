"""Builds a `DefensePipeline` from the settings of a stack of defenses."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, cast

from fedmm_audit.config.base import ComponentConfig
from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import (
    BuiltInDefense,
    DpFedAvgSettings,
    DpSgdSettings,
    PrivacySettings,
    SecAggSettings,
)
from fedmm_audit.data.records import Dataset
from fedmm_audit.defenses.dp_fedavg import ClientPrivacy
from fedmm_audit.defenses.dp_sgd import build_private_training
from fedmm_audit.defenses.label_counts import get_training_budget, with_private_counts
from fedmm_audit.defenses.secagg import SecureAggregator
from fedmm_audit.federation.aggregators import build_aggregator
from fedmm_audit.federation.defense_pipeline import DefensePipeline
from fedmm_audit.federation.hooked import HookedMinibatches
from fedmm_audit.federation.local import Minibatches
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.target.audit_target import AuditTarget


@dataclass
class _Builder:
    pipeline: DefensePipeline
    model: AuditTarget
    data: Dataset
    schedule: Schedule
    secure_aggregator: SecureAggregator | None

    def add_defense(self, defense: Defense, *accountants: Callable, **changes: Any) -> None:
        self.pipeline = replace(
            self.pipeline,
            defenses=(*self.pipeline.defenses, defense),
            accountants=self.pipeline.accountants + accountants,
            **changes,
        )


def build_defense_pipeline(
    stack: Sequence[ComponentConfig],
    model: AuditTarget,
    data: Dataset,
    schedule: Schedule,
    cleanup: ExitStack,
) -> DefensePipeline:
    """`stack` has passed `check_stack`. Processes that it starts end with `cleanup`."""
    train = schedule.settings
    pipeline = DefensePipeline(
        Minibatches(model, data.open(), train), aggregator=build_aggregator(train.aggregator)
    )
    # The protocol comes last in a stack, but shared noise is calibrated to its threshold.
    secure_aggregator = None
    if stack and isinstance(stack[-1], SecAggSettings):
        secure_aggregator = SecureAggregator(stack[-1], schedule.cohort_size, cleanup)
    builder = _Builder(pipeline, model, data, schedule, secure_aggregator)
    for part in stack:
        if isinstance(part, Defense):
            builder.add_defense(part)
        else:
            cast(BuiltInDefense, part).install(builder)
    pipeline = builder.pipeline
    if pipeline.defenses and pipeline.defenses[0].training_hooks():
        hooked = HookedMinibatches(model, data.open(), train, pipeline.defenses[0])
        pipeline = replace(pipeline, procedure=hooked)
    if pipeline.accountants and train.optimizer == "fedgen":
        parts = [part for part in stack if isinstance(part, PrivacySettings)]
        share = train.fedgen.count_budget
        return with_private_counts(
            pipeline, parts, share, data, schedule.count_max_participations()
        )
    return pipeline


def install_update_defense(settings: BuiltInDefense, builder: _Builder) -> None:
    defense_class = resolve_name(f"fedmm_audit.defenses.{settings.implementation}")
    builder.add_defense(defense_class(**settings.plain()))


def install_dp_sgd(settings: DpSgdSettings, builder: _Builder) -> None:
    train, data = builder.schedule.settings, builder.data
    budget = get_training_budget(settings, train, data.count_units(settings.unit))
    private = build_private_training(
        budget, train, builder.model, data, builder.schedule.count_max_participations()
    )
    builder.add_defense(
        private.as_defense(),
        private.compute_guarantees,
        procedure=private,
        fixed_steps=private.steps,
    )


def install_dp_fedavg(settings: DpFedAvgSettings, builder: _Builder) -> None:
    client_count = builder.data.count_units("client")
    privacy = ClientPrivacy(
        get_training_budget(settings, builder.schedule.settings, client_count),
        builder.schedule.count_max_participations(),
        client_count,
        builder.model.layout.size,
        builder.secure_aggregator,
    )
    builder.add_defense(
        privacy.as_defense(), privacy.compute_guarantees, server_noise=privacy.server_noise
    )


def install_secagg(settings: SecAggSettings, builder: _Builder) -> None:
    assert builder.secure_aggregator
    builder.add_defense(
        builder.secure_aggregator.as_defense(), aggregator=builder.secure_aggregator
    )
