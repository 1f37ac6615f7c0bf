"""Running jobs as soon as their inputs exist, on this machine or on a cluster."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any, Self

import loky

from fedmm_audit.cache import Cache
from fedmm_audit.config.scenario import Execution
from fedmm_audit.errors import InputError, RunError
from fedmm_audit.jobs.job import REPORT_SECONDS, Job, Task
from fedmm_audit.jobs.job_queue import JobQueue
from fedmm_audit.jobs.node_info import (
    NodeInfo,
    find_unshared_path,
    get_node_info,
    get_software_versions,
)
from fedmm_audit.jobs.pool import Node, Pool, WorkerFailure
from fedmm_audit.jobs.processes import ProcessPool
from fedmm_audit.jobs.ray_cluster import RayCluster
from fedmm_audit.progress import Display
from fedmm_audit.staging import remove_stale_directories

_MAX_DEFAULT_WORKERS = 8
_GPU_BYTES_PER_WORKER = 4 * 2**30
_MAX_ATTEMPTS = 3
_PRELOADED_FUNCTION = "fedmm_audit.runner.train_job:check_setup"
_QUERY_GPU_FRACTION = 0.001


@dataclass(frozen=True)
class Capacity:
    device: str
    workers: int
    gpus_per_job: float = 0.0


class Workers:
    """The scheduler. Workers start in `__enter__`, and preload modules in the background."""

    def __init__(self, execution: Execution, display: Display) -> None:
        self.execution = execution
        self.display = display
        self.cache = Cache.from_root(execution.cache)
        self._failure_counts: Counter[str] = Counter()

    def __enter__(self) -> Self:
        execution = self.execution
        self._remove_stale_files()
        with ExitStack() as cleanup:
            self._progress_directory = cleanup.enter_context(self.cache.open_scratch_directory())
            count = execution.workers or min(loky.cpu_count(), _MAX_DEFAULT_WORKERS)
            self._pool: Pool = (
                RayCluster(execution.cluster, execution.nodes, count)
                if execution.cluster
                else ProcessPool(count, _PRELOADED_FUNCTION)
            )
            cleanup.callback(self._remove_stale_files)
            cleanup.callback(self._pool.close)
            self._nodes = self._pool.list_nodes()
            if execution.cluster or execution.device == "cuda":
                # Validate the cluster and the device before features are computed.
                names = ", ".join(node.name for node in self._nodes)
                self.require_shared_files({})
                self.display.say(
                    f"Workers: {self.capacity.workers} on {names} ({self.capacity.device})."
                )
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @cached_property
    def capacity(self) -> Capacity:
        node_infos = self._query_nodes(
            partial(get_node_info, self.execution.device), self.execution.device != "cpu"
        )
        for node, info in node_infos.items():
            for name, expected in get_software_versions().items():
                if info.software.get(name) != expected:
                    raise InputError(
                        f"Workers on {node.name} have {name} {info.software.get(name)}, and this "
                        f"process has {expected}. Install the same everywhere, then start anew."
                    )
        return compute_capacity(node_infos, self.execution)

    def require_shared_files(self, files: Mapping[Path, str]) -> None:
        """Raise if a node cannot access the cache, the working directory or one of `files`."""
        if not self.execution.cluster:
            return
        # The progress directory is new, so a node-local cache at the same path fails the check.
        shared = {self._progress_directory: None, Path.cwd(): None, **files}
        for node, path in self._query_nodes(partial(find_unshared_path, shared)).items():
            if path:
                subject = (
                    f"the cache in {self.cache.root}" if path == self._progress_directory else path
                )
                raise InputError(
                    f"The node {node.name} does not see {subject} as this machine does. Put it on "
                    "a file system that all nodes mount at one path, or leave the node out with "
                    "nodes=[...]."
                )

    def run_jobs(self, stage: str, jobs: Iterable[Job]) -> None:
        """Run the `jobs` that are not cached, and their dependencies."""
        queue = JobQueue(jobs, lambda job: self.cache.has_entry(job.kind, job.key))
        if not queue.unfinished:
            return
        capacity = self.capacity
        with self.display.show_progress(stage) as advance:
            while queue.unfinished:
                while len(queue.running) < capacity.workers and (job := queue.start_next()):
                    task = Task(
                        job, self.cache, capacity.device, self._progress_directory / job.key
                    )
                    self._pool.submit_call(job.key, task, self._nodes, capacity.gpus_per_job)
                for key, result in self._pool.poll_results(REPORT_SECONDS).items():
                    job = queue.unfinished[key]
                    if isinstance(result, WorkerFailure):
                        self._record_failure(key, job.title, result)
                        queue.requeue_job(key)
                    elif result:
                        raise result
                    else:
                        self.cache.mark_verified(job.kind, key)
                        queue.mark_finished(key)
                advance(
                    queue.estimate_progress(
                        {key: self._read_progress(key) for key in queue.running}
                    )
                )

    def _query_nodes(self, query: Callable[[], Any], with_gpu: bool = False) -> dict[Node, Any]:
        def submit_query(node: Node) -> None:
            gpus = _QUERY_GPU_FRACTION if with_gpu and node.gpus else 0
            self._pool.submit_call(node.id, query, [node], gpus)

        nodes, results = {node.id: node for node in self._nodes}, dict[Node, Any]()
        for node in self._nodes:
            submit_query(node)
        while len(results) < len(nodes):
            for call_id, result in self._pool.poll_results(REPORT_SECONDS).items():
                if isinstance(result, WorkerFailure):
                    self._record_failure(call_id, f"Starting up on {nodes[call_id].name}", result)
                    submit_query(nodes[call_id])
                else:
                    results[nodes[call_id]] = result
        return results

    def _record_failure(self, call_id: str, title: str, failure: WorkerFailure) -> None:
        self._failure_counts[call_id] += 1
        if self._failure_counts[call_id] == _MAX_ATTEMPTS:
            raise RunError(
                f"{title} lost its worker {_MAX_ATTEMPTS} times, perhaps for lack of memory; fewer "
                f"workers= may help. Finished jobs are kept.\n{failure.cause.strip()}"
            )
        self.display.say(f"{title} lost its worker, and starts again.")

    def _remove_stale_files(self) -> None:
        self.cache.remove_stale_files()
        remove_stale_directories(
            Path(gettempdir())
        )  # The command defense writes private updates there.

    def _read_progress(self, key: str) -> float:
        with suppress(OSError, ValueError):
            return float((self._progress_directory / key).read_text())
        return 0.0


def compute_capacity(node_infos: Mapping[Node, NodeInfo], execution: Execution) -> Capacity:
    """Choose one device type for all nodes, and the number of concurrent jobs."""
    cores = sum(node.cores for node in node_infos)
    if cpu_nodes := [node.name for node, info in node_infos.items() if info.device != "cuda"]:
        if execution.device == "cuda":
            raise InputError(f"device=cuda needs a GPU, and PyTorch finds none on {cpu_nodes[0]}.")
        return Capacity("cpu", min(cores, execution.workers or cores))
    gpus = sum(node.gpus for node in node_infos)
    if execution.workers:
        per_gpu = -(-execution.workers // gpus)
    else:
        free = min(info.free_gpu_bytes for info in node_infos.values())
        per_gpu = max(1, free // _GPU_BYTES_PER_WORKER)
    # No more than an even share of the cores, or Ray would fill one GPU and leave others idle.
    per_gpu = min(per_gpu, -(-cores // gpus))
    slots = sum(min(node.cores, node.gpus * per_gpu) for node in node_infos)
    return Capacity("cuda", min(slots, execution.workers or slots), 1 / per_gpu)
