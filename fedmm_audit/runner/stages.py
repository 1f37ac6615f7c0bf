"""An audit from start to end: data, checks, tuning, training, attacks and tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from time import monotonic

import pandas as pd

from fedmm_audit.cache import Cache, compute_digest
from fedmm_audit.config.compatibility import check_regression
from fedmm_audit.config.scenario import Plan, Scenario
from fedmm_audit.config.variants import DATA_FRAME, PYTHON_DATASETS, Variant, with_controls
from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import Dataset
from fedmm_audit.jobs import Job, Workers
from fedmm_audit.progress import Display
from fedmm_audit.reporting.run import Run
from fedmm_audit.runner.captured_variant_jobs import CapturedVariantJobs
from fedmm_audit.runner.plan import Planner
from fedmm_audit.runner.run_metadata import describe_run
from fedmm_audit.runner.tables import build_tables
from fedmm_audit.runner.tuning import tune_variants
from fedmm_audit.runner.variant_jobs import VariantJobs, apply_data_corruptions
from fedmm_audit.runner.variant_results import VariantResults


class Runner:
    """A gate may ask for more seeds, so workers, data and hashes last from one run to the next."""

    def __init__(self, workers: Workers, table: pd.DataFrame | Corpus | None) -> None:
        self.workers = workers
        self.get_dataset = _DatasetCache(workers.cache, workers.display, table)

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.workers.cache, self.workers.capacity.device)

    def run(self, scenario: Scenario) -> Run:
        plan, variants, workers = scenario.plan, scenario.variants, self.workers
        timings: dict[str, float] = {}
        with _time_stage(timings, "data"):
            datasets = [self.get_dataset(variant) for variant in variants]
        # No long job starts until all checks have passed, so that bad input is refused at once.
        with _time_stage(timings, "checks"):
            planned = [self._plan_variant(plan, variant) for variant in with_controls(variants)]
            checks = [job for variant_jobs in planned for job in variant_jobs.list_checks()]
            jobs = _collect_jobs(planned)
            workers.require_shared_files(self.planner.files)
            workers.run_jobs("Checking", checks)
            for message in filter(None, map(VariantJobs.describe_extended_bands, planned)):
                self.get_dataset.log_once(message)
        if plan.tune:
            with _time_stage(timings, "tuning"):
                given = list(zip(variants, datasets, strict=True))
                variants = tune_variants(given, plan.tune, plan.seeds[0], self.planner, workers)
            planned = [self._plan_variant(plan, variant) for variant in with_controls(variants)]
            jobs = _collect_jobs(planned)
        with _time_stage(timings, "training_and_attacks"):
            workers.run_jobs("Training and attacking" if plan.attacks else "Training", jobs)

        all_results = [VariantResults(variant_jobs) for variant_jobs in planned]
        run_metadata = describe_run(
            plan, all_results, timings, workers.capacity.workers, self.planner
        )
        return Run(scenario.resolved, run_metadata, *build_tables(plan, all_results))

    def _plan_variant(self, plan: Plan, variant: Variant) -> VariantJobs:
        data = self.get_dataset(variant)
        if data.schema.is_regression:
            check_regression(variant.setup, plan.attacks)
        if variant.setup.membership:
            # Shadows serve all seeds, so all must have the same records to choose from.
            data = apply_data_corruptions(variant.setup, data, variant.setup.data.seed)
        jobs_class = CapturedVariantJobs if variant.setup.captured else VariantJobs
        return jobs_class(plan, variant, data, self.planner)


def _collect_jobs(planned: list[VariantJobs]) -> list[Job]:
    # Defended variants come last in a scenario and take longest, so they start first.
    return [job for variant_jobs in reversed(planned) for job in variant_jobs.list_jobs()]


class _DatasetCache:
    """Prepares each distinct dataset once, and logs each message once."""

    def __init__(self, cache: Cache, display: Display, table: pd.DataFrame | Corpus | None) -> None:
        self.cache, self.display, self.table = cache, display, table
        self.prepared: dict[str, Dataset] = {}
        self.logged_messages: set[str] = set()

    def __call__(self, variant: Variant) -> Dataset:
        settings, captured = variant.setup.data, variant.setup.captured
        names = [pair.client for pair in captured.find_pairs()] if captured else None
        speech = variant.setup.model.speech
        pretrained = variant.setup.model.pretrained
        key = compute_digest(settings.plain(), names, speech and speech.plain(), pretrained)
        if key not in self.prepared:
            table = self.table if settings.name in (DATA_FRAME, PYTHON_DATASETS) else None
            self.prepared[key] = prepare(
                settings, self.cache, self.log_once, table, names, speech, pretrained
            )
        return self.prepared[key]

    def log_once(self, message: str) -> None:
        if message not in self.logged_messages:
            self.logged_messages.add(message)
            self.display.say(message)


@contextmanager
def _time_stage(timings: dict[str, float], stage: str) -> Iterator[None]:
    start_time = monotonic()
    yield
    timings[stage] = round(monotonic() - start_time, 2)
