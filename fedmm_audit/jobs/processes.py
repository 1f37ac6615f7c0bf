"""Worker processes on this machine, none of which outlives the run."""

import os
import shutil
import signal
import sys
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from multiprocessing import Pipe, current_process
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any

import loky
from loky.backend.utils import kill_process_tree

from fedmm_audit.jobs.job import WORKER_ENVIRONMENT, load_function
from fedmm_audit.jobs.pool import Node, WorkerFailure

# Where psutil is installed, loky restarts a process that grows by 300 MB, and warns of a leak.
# Ours grow by design: they keep freed memory, mapped records and the connection to Ray.
_NO_MEMORY_RESTART = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(sys.maxsize)}


class ChildProcess:
    """A process that exits, with its descendants, when the parent does, even on SIGKILL."""

    def __init__(self, environment: dict[str, str], temp_directory: str | None = None) -> None:
        """`temp_directory` is removed when the process exits."""
        self._temp_directory = temp_directory
        self._pipe_reader, self._pipe_writer = Pipe(duplex=False)
        self._executor = loky.ProcessPoolExecutor(
            1,
            initializer=_initialize_child,
            initargs=(self._pipe_reader, temp_directory),
            env=environment | _NO_MEMORY_RESTART,
        )

    def submit_call(self, call: Callable[[], Any]) -> Future:
        try:
            return self._executor.submit(call)
        except loky.BrokenProcessPool as error:
            failed: Future = Future()
            failed.set_exception(error)
            return failed

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)
        self._pipe_reader.close()
        self._pipe_writer.close()
        if self._temp_directory:
            shutil.rmtree(self._temp_directory, ignore_errors=True)


class ProcessPool:
    """One executor per process, so that a crash loses only that process's job."""

    def __init__(self, count: int, preload: str) -> None:
        self._count, self._preload_function = count, preload
        self._idle = [self._spawn_worker() for _ in range(count)]
        self._busy: dict[Future, tuple[str, ChildProcess]] = {}

    def list_nodes(self) -> list[Node]:
        return [Node("", "this machine", self._count, gpus=1)]

    def submit_call(
        self, call_id: str, call: Callable[[], Any], nodes: list[Node], gpus: float
    ) -> None:
        child = self._idle[-1]
        self._busy[child.submit_call(call)] = call_id, child
        self._idle.pop()

    def poll_results(self, timeout: float) -> dict[str, Any]:
        results = {}
        for future in wait(self._busy, timeout, FIRST_COMPLETED).done:
            call_id, child = self._busy[future]
            try:
                results[call_id] = future.result()
            except loky.BrokenProcessPool as error:
                results[call_id] = WorkerFailure(str(error))
                child.close()
                child = self._spawn_worker()
            self._idle.append(child)
            del self._busy[future]
        return results

    def close(self) -> None:
        for child in (*self._idle, *(child for _, child in self._busy.values())):
            child.close()

    def _spawn_worker(self) -> ChildProcess:
        child = ChildProcess(WORKER_ENVIRONMENT)
        child.submit_call(partial(_load_in_worker, self._preload_function))
        return child


def _load_in_worker(function: str) -> None:
    load_function(function)


def _initialize_child(pipe_reader: Connection, temp_directory: str | None) -> None:
    def exit_with_parent() -> None:
        try:
            pipe_reader.poll(None)  # Nothing is ever sent, so this returns when the pipe closes.
        finally:
            if temp_directory:
                shutil.rmtree(temp_directory, ignore_errors=True)
            try:
                kill_process_tree(current_process())
            finally:
                os._exit(1)

    # SIGINT reaches the whole process group, and only the main process handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=exit_with_parent, daemon=True).start()
