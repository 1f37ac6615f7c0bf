import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fedmm_audit.jobs.ray_cluster import build_local_environment

pytestmark = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15 or later."
)

TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for name in ("first", "second"):
    cluster.add_node(node_name=name, node_ip_address="127.0.0.1", include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
WITHOUT_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@pytest.fixture
def two_nodes(monkeypatch):
    """Yield the cluster's address. Nodes start outside the run's directory, with two threads
    each."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # The cluster and the commands that join it share this token.
        (token_path := Path(home) / "token").write_text(secrets.token_hex(32))
        monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(token_path))
        environment = os.environ | build_local_environment(Path(home))
        environment |= {"RAY_TMPDIR": home, "OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", TWO_NODES]
        with subprocess.Popen(command, cwd=home, env=environment, **pipes) as cluster:
            yield cluster.stdout.readline().strip()
            cluster.communicate()


def test_two_nodes_give_the_results_of_one_process_though_a_worker_is_killed(
    cli, reference_results, two_nodes
):
    command, worker = cli.start_and_hold(f"cluster={two_nodes}", "out=run")
    cli.wait_for(lambda: len(list(cli.directory.glob("parent-*"))) == 2, command)
    os.kill(worker, signal.SIGKILL)
    assert "lost its worker" in cli.finish(command)
    assert cli.read_results("run") == reference_results
    cli.wait_for(lambda: not cli.list_processes())
    assert not cli.list_staging_directories()

    stderr = cli.finish(cli.start(f"cluster={two_nodes}", "nodes=[first,thrid]"), 2)
    assert "no node 'thrid'" in stderr


def test_a_local_cluster_uses_no_address_but_loopback_and_ends_with_the_run(cli, reference_results):
    tracer = ["strace", "-f", "--seccomp-bpf", "-o", cli.directory / "trace"]
    prefix = [*WITHOUT_NETWORK, *tracer, "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("It needs strace, and a network namespace.")
    cli.finish(cli.start("cluster=local", "workers=1", "out=run", prefix=prefix))
    assert cli.read_results("run") == reference_results
    assert not cli.list_processes()
    trace = (cli.directory / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
