"""Libraries print no warning in a normal run, in the main process or in a worker."""

import re

from fedmm_audit.jobs.processes import ChildProcess


def test_a_run_prints_no_warning(cli, monkeypatch):
    # Deprecations too: they are hidden by default, and become errors in a later release.
    monkeypatch.setenv("PYTHONWARNINGS", "default::DeprecationWarning")
    scenario = cli.directory / "tiny.yaml"
    scenario.write_text(
        scenario.read_text()
        .replace('held: {defense: "trap:Trap"}', "private: {defense: dp_sgd}")
        .replace("steps: 2}]", "steps: 2}, {name: adaptive, steps: 2, prior_steps: 2}]")
    )
    stderr = cli.finish(cli.start("seeds=[0]", "workers=1", "out=run"))
    assert (cli.directory / "run" / "report.html").exists()
    assert not re.findall(r"(?i).*(?:warn|deprecat|site-packages).*", stderr)


def test_a_worker_may_grow_without_being_restarted_as_a_memory_leak():
    def get_growth_limit():
        from loky import process_executor

        return process_executor._MAX_MEMORY_LEAK_SIZE

    child = ChildProcess({})
    try:
        assert child.submit_call(get_growth_limit).result(60) > 2**40
    finally:
        child.close()
