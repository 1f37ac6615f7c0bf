"""The calls to Ray. They run only in the process that `RayCluster` starts for them."""

import logging
import socket
from collections.abc import Callable
from functools import cache
from typing import Any

from fedmm_audit.errors import InputError, RunError
from fedmm_audit.jobs.job import WORKER_ENVIRONMENT
from fedmm_audit.jobs.pool import Node, WorkerFailure

Members = tuple[list[Node], list[set[str]]]
"""The nodes that are up, and the names that each goes by."""

_OBJECT_STORE_BYTES = 2**28
_CONNECT_SECONDS = 5
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_running: dict[Any, tuple[str, list[Node]]] = {}


def start_local(cores: int, temp_directory: str) -> Members:
    import ray

    ray.init(
        "local",
        num_cpus=cores,
        resources={"TPU": 0},  # On finding one, Ray would ask a metadata service about it.
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=temp_directory,
        **_QUIET,
    )
    return _list_members()


def join_cluster(address: str) -> Members:
    import ray

    host, _, port = address.rpartition(":")
    try:
        # Ray would keep trying a wrong address for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, runtime_env={"env_vars": WORKER_ENVIRONMENT}, **_QUIET)
    except Exception as error:
        raise InputError(
            f"Cannot join cluster={address}: {str(error).rstrip('.')}. Name the address of its "
            "head, and run this command on one of its nodes."
        ) from None
    return _list_members()


def submit_call(call_id: str, call: Callable[[], Any], nodes: list[Node], gpus: float) -> None:
    # By id, so that a node that joins later gets nothing.
    selector = {"ray.io/node-id": f"in({','.join(node.id for node in nodes)})"}
    _running[_remote_call(gpus).options(label_selector=selector).remote(call)] = call_id, nodes


def poll_results(timeout: float) -> dict[str, Any]:
    import ray
    from ray.exceptions import RayError, RayTaskError

    results = {}
    for reference in ray.wait(list(_running), timeout=timeout)[0]:
        call_id, nodes = _running.pop(reference)
        try:
            results[call_id] = ray.get(reference)
        except RayTaskError as error:
            # Jobs return their failures, so this one arose before any of our code ran.
            raise InputError(
                f"fedmm-audit does not load on {', '.join(node.name for node in nodes)}: "
                f"{str(error).strip().splitlines()[-1]}. Install the same version on every node."
            ) from None
        except RayError as error:
            results[call_id] = WorkerFailure(str(error))
    if not results:
        # Ray would wait for ever for a node that is gone.
        alive = {node.id for node in _list_members()[0]}
        for _, nodes in _running.values():
            if not any(node.id in alive for node in nodes):
                names = ", ".join(node.name for node in nodes)
                raise RunError(f"The cluster has lost {names}. Finished jobs are kept.")
    return results


@cache
def _remote_call(gpus: float) -> Any:
    import ray

    def call_function(function: Callable[[], Any]) -> Any:
        return function()

    # The scheduler retries, as it does without Ray.
    return ray.remote(num_cpus=1, num_gpus=gpus, max_retries=0)(call_function)


def _list_members() -> Members:
    import ray

    alive = [node for node in ray.nodes() if node["Alive"]]
    nodes = [
        Node(n["NodeID"], n["NodeName"], *(int(n["Resources"].get(r, 0)) for r in ("CPU", "GPU")))
        for n in alive
    ]
    return nodes, [
        {n["NodeName"], n["NodeManagerHostname"], n["NodeManagerAddress"]} for n in alive
    ]
