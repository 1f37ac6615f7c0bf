"""The scheduler's decisions, over a fake pool with scripted results."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedmm_audit import InputError, RunError
from fedmm_audit.config.scenario import Execution, load_scenario
from fedmm_audit.jobs import Job, Workers, ray_cluster, workers
from fedmm_audit.jobs.job import Task
from fedmm_audit.jobs.node_info import NodeInfo, get_software_versions
from fedmm_audit.jobs.pool import Node, WorkerFailure
from fedmm_audit.jobs.workers import Capacity, compute_capacity
from fedmm_audit.progress import Display

GIB = 2**30


class FakePool:
    def __init__(self, result):
        self.result, self.calls, self.waiting, self.closed = result, [], {}, False

    def list_nodes(self):
        return [Node("1", "far", 2, 0)]

    def submit_call(self, call_id, call, nodes, gpus):
        self.calls.append(call)
        self.waiting[call_id] = self.result(call)

    def poll_results(self, timeout):
        results, self.waiting = self.waiting, {}
        return results

    def close(self):
        self.closed = True


@pytest.fixture
def on_cluster(monkeypatch, tmp_path):
    def make_workers(result):
        pool = FakePool(result)
        monkeypatch.setattr(workers, "RayCluster", lambda *_: pool)
        return Workers(Execution(cache=tmp_path, cluster="head:6379"), Display(False)), pool

    return make_workers


def test_a_job_that_always_kills_its_worker_is_given_up(on_cluster):
    cluster, pool = on_cluster(
        lambda call: WorkerFailure("SIGKILL") if isinstance(call, Task) else call()
    )
    with pytest.raises(RunError, match=r"(?s)Big job lost its worker 3 times.*SIGKILL"), cluster:
        cluster.run_jobs("Stage", [Job("kind", "key", "Big job", "", ())])
    assert sum(isinstance(call, Task) for call in pool.calls) == 3
    assert pool.closed


def test_a_plug_in_that_exits_is_a_crash_and_not_a_finished_job(cache, tmp_path, monkeypatch):
    (tmp_path / "leaving.py").write_text("def job(directory, report): raise SystemExit(0)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("torch.set_flush_denormal", lambda _: None)
    failure = Task(Job("kind", "key", "Mine", "leaving:job", ()), cache, "cpu", tmp_path / "n")()
    assert isinstance(failure, RunError)
    assert not cache.has_entry("kind", "key")


def test_a_node_with_other_software_is_refused(on_cluster):
    def report_older_version(call):
        result = call()
        return result and replace(result, software=get_software_versions() | {"torch": "1.0"})

    cluster, pool = on_cluster(report_older_version)
    with pytest.raises(InputError, match=r"on far have torch 1\.0"), cluster:
        pass
    assert pool.closed


def test_a_node_with_an_unshared_cache_is_refused(on_cluster, tmp_path):
    def report_unshared_path(call):
        (tmp_path / "fedmm-audit-entries").rename(tmp_path / "unmounted")
        (tmp_path / "fedmm-audit-entries").mkdir()
        return call()

    with (
        pytest.raises(InputError, match="far does not see the cache"),
        on_cluster(report_unshared_path)[0],
    ):
        pass


def test_a_node_with_another_plug_in_is_refused(on_cluster):
    cluster, _ = on_cluster(lambda call: call())
    with cluster, pytest.raises(InputError, match=r"far does not see .*test_workers\.py"):
        cluster.require_shared_files({Path(__file__): "the hash here"})


@pytest.mark.parametrize(
    ("nodes", "settings", "expected"),
    [
        ([(8, 1, None)], {}, Capacity("cpu", 8)),
        ([(8, 1, 13 * GIB)], {}, Capacity("cuda", 3, 1 / 3)),
        ([(8, 1, 2 * GIB)], {}, Capacity("cuda", 1, 1)),
        ([(8, 1, 78 * GIB)], {}, Capacity("cuda", 8, 1 / 8)),
        ([(6, 1, 2 * GIB)], {"workers": 6}, Capacity("cuda", 6, 1 / 6)),
        ([(8, 4, 78 * GIB)], {}, Capacity("cuda", 8, 1 / 2)),
        ([(4, 1, 78 * GIB), (16, 0, None)], {}, Capacity("cpu", 20)),
        ([(4, 0, None), (16, 0, None)], {"workers": 5}, Capacity("cpu", 5)),
    ],
)
def test_the_number_of_workers_follows_cores_and_gpu_memory(nodes, settings, expected):
    surveys = {
        Node(str(n), "node", cores, gpus): NodeInfo({}, "cuda" if free else "cpu", free or 0)
        for n, (cores, gpus, free) in enumerate(nodes)
    }
    assert compute_capacity(surveys, Execution(**settings)) == expected


def test_cuda_without_a_gpu_is_bad_input():
    with pytest.raises(InputError, match="finds none on plain"):
        compute_capacity(
            {Node("", "plain", 2, 1): NodeInfo({}, "cpu", 0)}, Execution(device="cuda")
        )


@pytest.mark.parametrize(
    "settings",
    [{"cluster": "auto"}, {"cluster": "ray://head:10001"}, {"nodes": "a"}, {"device": "gpu"}],
    ids=str,
)
def test_bad_execution_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        load_scenario("smoke", settings)


def test_execution_settings_stay_out_of_the_saved_ones():
    settings = {"cluster": "head:6379", "nodes": ["a"], "device": "cpu", "workers": 2}
    assert load_scenario("smoke", settings).resolved == load_scenario("smoke").resolved


@pytest.mark.parametrize(
    ("python_version", "message"),
    [((3, 14), r"needs Ray 2\.61\.0.*finds 2\.60\.0"), ((3, 15), r"no build for Python 3\.15")],
)
def test_an_unchecked_version_of_ray_is_not_started(monkeypatch, python_version, message):
    monkeypatch.setattr(ray_cluster, "sys", SimpleNamespace(version_info=python_version))
    monkeypatch.setattr(ray_cluster, "version", lambda _: "2.60.0")
    monkeypatch.setattr(ray_cluster, "ChildProcess", lambda *_: pytest.fail("It was started."))
    with pytest.raises(InputError, match=message):
        ray_cluster.RayCluster("local", (), 1)


def test_progress_reaches_the_whole(on_cluster, monkeypatch, capsys):
    monkeypatch.setattr("fedmm_audit.progress._LOG_SECONDS", -1)
    cluster, _ = on_cluster(lambda call: None if isinstance(call, Task) else call())
    cluster.display = Display(True)
    with cluster:
        cluster.run_jobs("Stage", [Job("kind", key, key, "", ()) for key in "abc"])
    assert "Stage: 100%, 0:00:00 left" in capsys.readouterr().err
