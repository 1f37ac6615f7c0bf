import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chisquare

from fedmm_audit.errors import InputError, RunError
from fedmm_audit.secure_sum import CryptenServers, FixedPoint, Stage, crypten_backend

needs_crypten = pytest.mark.skipif(
    not find_spec("crypten") and not os.environ.get("CI"),
    reason=f"run: {crypten_backend.INSTALL_COMMAND}",
)
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

UPDATES = np.random.default_rng(0).uniform(-8, 8, (10, 200_000))
ENCODING = FixedPoint(8.0, 10)
VECTORS, _ = ENCODING.encode(UPDATES)


@pytest.fixture(scope="module")
def servers():
    with CryptenServers() as started:
        yield started


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


@needs_crypten
def test_three_processes_match_the_plain_sum_round_after_round(servers):
    assert len({os.getpid(), *servers.pids}) == 4
    for size in (200_000, 1, 0, 77):
        outcome = servers.sum(VECTORS[:, :size], 7)
        expected = UPDATES[:, :size].sum(axis=0)
        np.testing.assert_allclose(ENCODING.decode(outcome.total), expected, rtol=0, atol=1e-5)
        assert outcome.upload_bytes == 3 * 4 * size


@needs_crypten
def test_sums_at_the_extremes_are_exact(servers):
    extremes, _ = ENCODING.encode(np.tile([-8.0, 8.0, 0.0], (10, 1)))
    total = servers.sum(extremes, 10).total
    np.testing.assert_array_equal(total, extremes.sum(axis=0, dtype=np.uint32))


@needs_crypten
def test_dropouts_are_left_out_and_too_many_abort(servers):
    dropouts = dict(enumerate(Stage))
    aborted = servers.sum(VECTORS, 8, dropouts)
    assert (aborted.total, aborted.contributors) == (None, ())
    assert "threshold of 8" in aborted.abort_reason
    outcome = servers.sum(VECTORS, 7, dropouts)
    assert outcome.contributors == tuple(range(3, 10))
    np.testing.assert_array_equal(outcome.total, VECTORS[3:].sum(axis=0, dtype=np.uint32))


@needs_crypten
@needs_proc
def test_every_network_socket_is_on_loopback(servers):
    addresses = set()
    for pid in servers.pids:
        descriptors = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir()}
        for table in Path(f"/proc/{pid}/net").glob("[tu][cd]p*"):
            for fields in map(str.split, table.read_text().splitlines()[1:]):
                if f"socket:[{fields[9]}]" in descriptors:
                    listening = fields[3] == "0A"
                    endpoints = fields[1:2] if listening else fields[1:3]
                    addresses |= {endpoint.partition(":")[0] for endpoint in endpoints}
    assert addresses == {"0100007F"}


@needs_crypten
@needs_proc
@pytest.mark.parametrize(
    ("signal_name", "message"),
    [("SIGKILL", "server 1 ended with status -9"), ("SIGSTOP", "silent for 1 second")],
)
def test_a_dead_or_hung_server_is_an_error_that_stops_the_others(signal_name, message):
    with CryptenServers(parties=2) as failing_servers:
        if signal_name == "SIGSTOP":
            failing_servers.timeout = 1
        os.kill(failing_servers.pids[1], signal.Signals[signal_name])
        with pytest.raises(RunError, match=message):
            failing_servers.sum(VECTORS, 7)
        assert not any(map(is_running, failing_servers.pids))
        with pytest.raises(RunError, match="closed"):
            failing_servers.sum(VECTORS, 7)


@needs_crypten
def test_a_server_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(RunError, match="ended with status 1"):
        CryptenServers()


@needs_crypten
@needs_proc
def test_servers_end_when_their_parent_is_killed_during_start_up(tmp_path):
    script = (
        "import os, sys; from fedmm_audit.secure_sum.crypten_backend import _Party;"
        "print(_Party(0, 2, sys.argv[1]).process.pid, flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        server = int(parent.stdout.readline())
        assert wait_until((tmp_path / "rendezvous").exists), "the server blocks in the rendezvous"
        parent.kill()
    assert wait_until(lambda: not is_running(server))
    assert not tmp_path.exists()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@needs_crypten
def test_one_server_is_rejected():
    with pytest.raises(InputError, match="at least 2"):
        CryptenServers(parties=1)


def test_any_two_of_three_shares_look_uniform():
    vector = np.full(20_000, 5, np.uint32)
    shares = crypten_backend.make_additive_shares(vector, 3)
    np.testing.assert_array_equal(shares.sum(axis=0, dtype=np.uint32), vector)
    for observed in [*shares, *(shares + np.roll(shares, 1, axis=0))]:
        assert chisquare(np.bincount(observed.view(np.uint8), minlength=256)).pvalue > 1e-9


@pytest.mark.skipif(os.name != "posix", reason="refused earlier, for the platform")
def test_a_missing_installation_gives_the_command(monkeypatch):
    monkeypatch.setattr(crypten_backend, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install --no-deps crypten"):
        crypten_backend.require_installed()
