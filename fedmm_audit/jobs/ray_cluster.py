"""A Ray cluster as a pool of workers.

Left alone, Ray asks cloud metadata services where it runs, opens a socket toward a public DNS
server and posts a usage report. It reads the settings that stop this when it is imported, so it is
imported only in a child process that starts with them. The user's process stays as it was.
"""

import os
import site
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import loky
from platformdirs import user_cache_path

from fedmm_audit.errors import InputError, RunError, suggest
from fedmm_audit.jobs import ray_driver
from fedmm_audit.jobs.job import WORKER_ENVIRONMENT
from fedmm_audit.jobs.pool import Node
from fedmm_audit.jobs.processes import ChildProcess

CHECKED_VERSION = "2.61.0"
"""Read the source of any other for new connections before allowing it."""
_START_SECONDS = 120
_NO_TELEMETRY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    # Under `uv run`, Ray would upload the working directory, with any data in it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")


def build_local_environment(home: Path) -> dict[str, str]:
    """What a cluster on this machine is started with. `home` is an empty private folder."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    models = os.environ.get("HF_HOME") or str(user_cache_path("huggingface"))
    preserved = {"HF_HOME": models, "PYTHONUSERBASE": site.getuserbase()}
    return _NO_TELEMETRY | _LOOPBACK_ONLY | preserved | {"HOME": str(home)}


class RayCluster:
    def __init__(self, address: str, node_names: tuple[str, ...], local_cores: int) -> None:
        """`named` limits the nodes that get work. A `local` cluster is started here."""
        _check_version()
        self._address, self._node_names, home = address, node_names, None
        if address == "local":
            # Ray keeps sockets there, whose paths must be short.
            home = tempfile.mkdtemp(prefix="fedmm-ray-", dir="/tmp")
            environment = build_local_environment(Path(home))
            self._connect = partial(ray_driver.start_local, local_cores, home)
        else:
            # Given a loopback address, Ray would look for this machine's public one.
            loopback = address.rpartition(":")[0] in _LOOPBACK_HOSTS
            environment = _NO_TELEMETRY | (_LOOPBACK_ONLY if loopback else {})
            self._connect = partial(ray_driver.join_cluster, address)
        self._driver = ChildProcess(WORKER_ENVIRONMENT | environment, home)

    def list_nodes(self) -> list[Node]:
        try:
            nodes, names = self._call_driver(self._connect, _START_SECONDS)
        except TimeoutError:
            raise InputError(
                f"cluster={self._address} did not answer as a Ray cluster's head within "
                f"{_START_SECONDS} s. Its port is the one of `ray start --port`."
            ) from None
        for name in self._node_names:
            if not any(name in aliases for aliases in names):
                node_names = {name for aliases in names for name in aliases}
                raise InputError(f"The cluster has no node {name!r}. {suggest(name, node_names)}")
        selected = [
            node
            for node, aliases in zip(nodes, names, strict=True)
            if node.cores and (not self._node_names or aliases.intersection(self._node_names))
        ]
        if not selected:
            raise InputError(f"No node that may be used at {self._address} offers a CPU.")
        return selected

    def submit_call(
        self, call_id: str, call: Callable[[], Any], nodes: list[Node], gpus: float
    ) -> None:
        self._call_driver(partial(ray_driver.submit_call, call_id, call, nodes, gpus))

    def poll_results(self, timeout: float) -> dict[str, Any]:
        return self._call_driver(partial(ray_driver.poll_results, timeout))

    def close(self) -> None:
        # Ray ends a driver's workers with it, and a local cluster descends from the driver.
        self._driver.close()

    def _call_driver(self, call: Callable[[], Any], timeout: float | None = None) -> Any:
        try:
            return self._driver.submit_call(call).result(timeout)
        except (InputError, RunError, TimeoutError) as error:
            raise error from None
        except loky.BrokenProcessPool:
            raise RunError(
                f"The connection to cluster={self._address} was lost. Finished jobs are kept."
            ) from None
        except Exception as error:
            raise RunError(f"Ray failed: {error}") from error


def _check_version() -> None:
    try:
        installed = version("ray")
    except PackageNotFoundError:
        installed = "none"
    if installed == CHECKED_VERSION:
        return
    if sys.version_info >= (3, 15):
        raise InputError(
            f"cluster= needs Ray {CHECKED_VERSION}, which has no build for Python 3.15 or later. "
            'Use workers= instead, or run pip install ".[cluster]" under Python 3.14.'
        )
    raise InputError(
        f"cluster= needs Ray {CHECKED_VERSION}, whose connections have been checked, and "
        f'finds {installed}. In a clone of fedmm-audit, run: pip install ".[cluster]"'
    )
