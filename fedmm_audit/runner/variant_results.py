"""The results of one variant's jobs."""

from dataclasses import dataclass
from functools import cached_property

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.variants import Variant
from fedmm_audit.data.records import Dataset
from fedmm_audit.jobs import Job
from fedmm_audit.limitations import Cause, Limitation, Limitations, limit_if
from fedmm_audit.reporting.run import ALL_CLIENTS
from fedmm_audit.runner.variant_jobs import VariantJobs


@dataclass(frozen=True)
class VariantResults:
    variant_jobs: VariantJobs

    @property
    def variant(self) -> Variant:
        return self.variant_jobs.variant

    @property
    def data(self) -> Dataset:
        return self.variant_jobs.data

    @cached_property
    def trainings(self) -> dict[int, dict]:
        return {seed: self._read_result(job) for seed, job in self.variant_jobs.trainings.items()}

    @cached_property
    def attacks(self) -> list[tuple[Attack, int, dict]]:
        """Tuples of (attack, round, result)."""
        return [(a, n, self._read_result(job)) for a, n, job in self.variant_jobs.attack_jobs]

    @cached_property
    def screenings(self) -> list[dict]:
        return [self._read_result(job) for job in self.variant_jobs.screenings]

    def _read_result(self, job: Job) -> dict:
        return self.variant_jobs.planner.read_result(job)

    def get_observer(self, attack: Attack) -> str:
        return self.variant.setup.observer if attack.requirements.reads_uploads else "model"

    def collect_rows(self, kind: str) -> list[dict]:
        """The attacks' `samples`, `control_samples` or `examples`, or the `rows` of an audit of
        epsilon."""
        rows = []
        for attack, round_number, result in self.attacks:
            columns: dict = {"attack": attack.label, "observer": self.get_observer(attack)}
            if kind != "rows":
                columns |= {"round": round_number, "victims": ALL_CLIENTS, "worst_case": False}
            rows += [columns | row for row in result.get(kind, ())]
        return rows

    def check_training(self, attack: Attack) -> Limitations:
        """Return the run-level limitations that apply to every slice of `attack`."""
        trainings = self.trainings.values()
        # A run that diverged may leak little only because it broke.
        diverged = limit_if(any(t["diverged_at"] for t in trainings), Cause.TRAINING_DIVERGED)
        if not attack.requirements.reads_uploads:
            return diverged
        # Only reconstruction takes the worst cases, and only membership reads every round.
        key = "missed" if attack.goal == "reconstruction" else "outliers"
        missed = attack.goal != "membership" and any(s[key] for s in self.screenings)
        return (
            diverged
            + tuple(Limitation(Cause(code)) for t in trainings for code in t["noise_faults"])
            + limit_if(missed, Cause.UNATTACKED_UPLOADS)
        )
