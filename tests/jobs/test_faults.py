import os
import signal


def test_ctrl_c_a_kill_and_a_lost_worker_leave_the_undisturbed_result(cli, reference_results):
    settings = "workers=1", "out=run"

    command, _ = cli.start_and_hold(*settings)
    os.killpg(command.pid, signal.SIGINT)
    stderr = cli.finish(command, 130)
    assert "resumes" in stderr
    assert "Traceback" not in stderr
    cli.wait_for(lambda: not cli.list_processes())
    assert not cli.list_staging_directories()
    finished = cli.list_entries()
    assert "trainings" in {entry.parent.name for entry in finished}

    command, _ = cli.start_and_hold(*settings)
    command.kill()
    cli.wait_for(lambda: not cli.list_processes())
    assert cli.list_staging_directories()
    assert not (cli.directory / "run").exists()

    command, worker = cli.start_and_hold(*settings)
    os.kill(worker, signal.SIGKILL)
    assert "lost its worker" in cli.finish(command)
    assert cli.read_results("run") == reference_results
    assert finished.items() <= cli.list_entries().items()
    assert not cli.list_staging_directories()
    cli.wait_for(lambda: not cli.list_processes())


def test_two_runs_share_a_cache_in_which_a_finished_job_is_damaged(cli, reference_results):
    first, _ = cli.start_and_hold("workers=1", "out=first")
    result = next(cli.directory.glob("cache/*/trainings/*/result.json"))
    os.truncate(result, 40)
    cli.finish(cli.start("workers=2", "out=second"))
    finished = cli.list_entries()
    cli.release()
    cli.finish(first)
    assert cli.read_results("first") == cli.read_results("second") == reference_results
    assert cli.list_entries() == finished
    assert not cli.list_staging_directories()
