"""CLI subprocesses, which a plug-in blocks at a known point so that a test can inject a fault."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

SCENARIO = """
extends: smoke
train: {rounds: 2, evaluations: 1}
model: {hidden: 16, filters: [8, 8], image_filters: [4, 8]}
variants:
  held: {defense: "trap:Trap"}
  noisy: {defense: [gaussian, secagg]}
attacks: [{name: dlg, steps: 2}]
victims: {rounds: [last], bands: {1: 2, 2-4: 0, 5-16: 0, 17+: 0}}
seeds: [0, 1]
cache: cache
"""
PLUG_IN = """
import os, time
from pathlib import Path
from fedmm_audit import Defense

class Trap(Defense):
    def client_update(self, update, context):
        import torch

        assert torch.get_num_threads() == 1
        Path(f"parent-{os.getppid()}").touch()
        if context.round == 2:
            try:
                Path("armed").rename(caught := Path(f"caught-{os.getpid()}"))
            except FileNotFoundError:
                return update
            while caught.exists():
                time.sleep(0.05)
        return update
"""
TIMEOUT_SECONDS = 180


class CliRunner:
    def __init__(self, directory):
        self.directory, self.started = directory, []
        (directory / "tiny.yaml").write_text(SCENARIO)
        (directory / "trap.py").write_text(PLUG_IN)

    def start(self, *settings, prefix=()):
        command = [*prefix, sys.executable, "-m", "fedmm_audit", "scenario=tiny.yaml", *settings]
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        # A shell's background job ignores Ctrl-C, and its children would too.
        usual = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            self.started.append(
                subprocess.Popen(command, cwd=self.directory, start_new_session=True, **pipes)
            )
        finally:
            signal.signal(signal.SIGINT, usual)
        return self.started[-1]

    def start_and_hold(self, *settings):
        """Return the command, and the PID of the worker that is blocked halfway through a
        training."""
        self.release()
        (self.directory / "armed").touch()
        command = self.start(*settings)
        (caught,) = self.wait_for(lambda: list(self.directory.glob("caught-*")), command)
        return command, int(caught.name.removeprefix("caught-"))

    def release(self):
        for file in self.directory.glob("caught-*"):
            file.unlink()

    def finish(self, command, status=0):
        _, stderr = command.communicate(timeout=TIMEOUT_SECONDS)
        assert command.returncode == status, stderr
        return stderr

    def wait_for(self, find, command=None):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (match := find()):
            assert command is None or command.poll() is None, command.communicate()[1]
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return match

    def read_results(self, out):
        lines = (self.directory / out / "results.csv").read_text().splitlines()
        return [line for line in lines if "_seconds" not in line]

    def list_entries(self):
        """The checksum file's modification time for each finished job."""
        checksum_files = self.directory.glob("cache/*/[!.]*/*/.seal")
        return {
            checksum_file.parent: checksum_file.stat().st_mtime_ns
            for checksum_file in checksum_files
        }

    def list_staging_directories(self):
        return list(self.directory.rglob(".fedmm-audit-draft-*"))

    def list_processes(self):
        """All processes whose working directory is `self.directory`, including orphans."""
        matches = []
        for link in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (link / "cwd").readlink() == self.directory:
                    matches.append(int(link.name))
        return matches


@pytest.fixture
def cli(tmp_path):
    if sys.platform != "linux":
        pytest.skip("Processes are looked up in /proc.")
    yield (cli := CliRunner(tmp_path))
    for command in cli.started:
        command.kill()


@pytest.fixture(scope="session")
def reference_results(tmp_path_factory):
    """The results of one worker."""
    cli = CliRunner(tmp_path_factory.mktemp("reference_results"))
    cli.finish(cli.start("workers=1", "out=run"))
    return cli.read_results("run")
