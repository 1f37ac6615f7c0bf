"""Which cache keys a change of settings invalidates."""

from collections import Counter

import pytest

from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.jobs.job_queue import JobQueue
from fedmm_audit.runner.plan import Planner
from fedmm_audit.runner.variant_jobs import VariantJobs

PRUNED = {"pruned": {"defense": "pruning"}}
FIRST_ATTACK = {"studies": 1, "screenings": 2, "attacks": 6}
BASE = {"variants": PRUNED, "attacks": ["dlg"], "seeds": [0, 1], "victims.rounds": ["last"]}


@pytest.fixture(scope="module")
def jobs_of(tmp_path_factory):
    cache = Cache.from_root(tmp_path_factory.mktemp("cache"))
    data = prepare(DataSettings(), cache)

    def kinds_by_key(changes, device="cpu"):
        scenario, planner = load_scenario("smoke", BASE | changes), Planner(cache, device)
        jobs = [
            j
            for v in scenario.variants
            for j in VariantJobs(scenario.plan, v, data, planner).list_jobs()
        ]
        return {key: job.kind for key, job in JobQueue(jobs, lambda _: False).unfinished.items()}

    return kinds_by_key


@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        # A defended variant's seed also has a screening, and an attack on its worst cases.
        ({}, {"seeds": [0, 1, 2]}, {"trainings": 2, "screenings": 1, "attacks": 3}),
        (
            {},
            {"variants": {"a": {"defense": "sign"}} | PRUNED},
            {"trainings": 2, "screenings": 2, "attacks": 4},
        ),
        ({}, {"attacks": ["adaptive", "dlg"]}, {"studies": 1, "attacks": 6}),
        ({"attacks": []}, {}, FIRST_ATTACK),
        ({"attacks": ["loss"]}, {"attacks": ["loss", "dlg"]}, FIRST_ATTACK),
        (
            {"attacks": [{"name": "lira", "shadows": 8}]},
            {"attacks": [{"name": "lira", "shadows": 8}], "seeds": [0, 1, 2]},
            {"trainings": 2, "attacks": 2},
        ),
        ({}, {"workers": 3, "title": "Other", "report.examples": False}, {}),
    ],
)
def test_an_addition_computes_only_what_is_new(jobs_of, before, after, new):
    earlier, later = jobs_of(before), jobs_of(after)
    assert earlier.keys() <= later.keys()
    assert Counter(later[key] for key in later.keys() - earlier.keys()) == new


def test_no_job_is_shared_between_types_of_device(jobs_of):
    assert jobs_of({}).keys().isdisjoint(jobs_of({}, "cuda"))
