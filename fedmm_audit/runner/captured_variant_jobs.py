"""The jobs of a variant whose updates were captured, so that nothing is trained."""

from functools import cached_property
from itertools import product

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.captured import Pair
from fedmm_audit.config.victims import band_limits
from fedmm_audit.data.captured import find_client_index
from fedmm_audit.errors import InputError
from fedmm_audit.jobs import Job
from fedmm_audit.runner.variant_jobs import VariantJobs, require_aux
from fedmm_audit.runner.victims import find_band


class CapturedVariantJobs(VariantJobs):
    @cached_property
    def _sizes(self) -> dict[Pair, int]:
        captured, sizes = self.variant.setup.captured, {}
        assert captured
        for pair in captured.find_pairs():
            if (client := find_client_index(self.data, pair.client)) is not None:
                sizes[pair] = len(self.data.clients[client])
            elif not (captured.records and self.plan.report.examples):
                raise InputError(
                    f"The data have no records of the client {pair.client!r}, so {pair.after.name} "
                    "cannot be scored. Add them under that name in the client column, and name it "
                    "in captured.client. To look at guesses without scores, set captured.records "
                    "and report.examples=true."
                )
            elif not captured.simulated:
                sizes[pair] = captured.records
        return sizes

    @cached_property
    def rounds(self) -> list[int]:
        return sorted({pair.round for pair in self._sizes}) or [1]

    @property
    def bands(self) -> list[str]:
        return sorted(set(map(find_band, self._sizes.values())), key=band_limits) or ["1"]

    @cached_property
    def trainings(self) -> dict[int, Job]:
        return {}

    def list_checks(self) -> list[Job]:
        require_aux(self.data)
        assert self.variant.setup.captured
        pairs = [] if self.variant.setup.captured.simulated else self._sizes
        return [self.planner.plan_captured_check(self.variant, self.data, pair) for pair in pairs]

    @cached_property
    def attack_jobs(self) -> list[tuple[Attack, int, Job]]:
        jobs: list[tuple[Attack, int, Job]] = []
        for attack, pair, seed in product(self.attacks, self._sizes, self.plan.seeds):
            check = self.planner.plan_captured_check(self.variant, self.data, pair)
            job = self.planner.plan_captured_attack(check, seed, attack)
            jobs.append((attack, pair.round, job))
        return jobs
