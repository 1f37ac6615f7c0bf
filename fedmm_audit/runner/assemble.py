"""Building a federation from its settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fedmm_audit.adversaries.poisoned_updates import Poisoners
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.defenses.stack import build_defense_pipeline
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.federation.self_training import SelfTraining
from fedmm_audit.streams import derive_rng
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.target.factory import build_target


def build_initial_model(setup: ExperimentConfig, data: Dataset, seed: int) -> AuditTarget:
    return build_target(data.schema, setup.model, int(derive_rng(seed, "weights").integers(2**63)))


@contextmanager
def assemble(
    setup: ExperimentConfig, data: Dataset, seed: int, model: AuditTarget | None = None
) -> Iterator[tuple[Federation, Schedule]]:
    """`model` overrides the architecture in `setup.model`."""
    model = model or build_initial_model(setup, data, seed)
    schedule = Schedule(len(data.clients), setup.train, seed)
    with ExitStack() as cleanup:
        pipeline = build_defense_pipeline(setup.defense, model, data, schedule, cleanup)
        sums_only = setup.observer == "aggregate"
        poisoners = Poisoners(setup.poisoning, data.malicious) if setup.poisoning else None
        components = data.open(), data.clients, setup.train, pipeline
        federation_class: type[Federation] = SelfTraining if data.schema.is_speech else Federation
        yield (
            federation_class(model, *components, seed, sums_only, poisoners, data.directory.parent),
            schedule,
        )
