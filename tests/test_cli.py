import subprocess
import sys

import pytest

from fedmm_audit import __version__
from fedmm_audit.cache import Cache
from fedmm_audit.cli import main


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("scenario=dlg_vs_prunning", ["'dlg_vs_prunning'", "Did you mean 'dlg_vs_pruning'"]),
        ("scenario=smoke train.round=5", ["train.round ", "Did you mean 'rounds'"]),
        ("scenario=smoke trian.rounds=5", ["trian", "Did you mean 'train'"]),
        ("scenario=smoke train.rounds=abc", ["'abc'", "integer", "200"]),
        ("scenario=smoke defense.ratio=1.5", ["1.5", "below 1"]),
        ("scenario=smoke variants.pruning.defense.ratio=1.5", ["1.5", "below 1", "0.9"]),
        ("scenario=smoke defense=prunning", ["'prunning'", "Did you mean 'pruning'"]),
        ("scenario=smoke train.optimizer=fedavgg", ["'fedavgg'", "Did you mean 'fedavg'"]),
        ("scenario=smoke data=clip_art", ["'clip_art'", "Did you mean 'clipart'"]),
        ("scenario=smoke attacks=[adaptiv]", ["'adaptiv'", "Did you mean 'adaptive'"]),
        ("scenario=smoke model.fusion=atention", ["Did you mean 'attention'"]),
        ("scenario=smoke workers=0", ["workers", "at least 1"]),
        ("scenario=smoke cluster=[::1]", ["cluster", "HOST:PORT"]),
        ("scenario=smoke seeds=[0,", ["not valid YAML"]),
        ("scenario=missing.yaml", ["missing.yaml"]),
        ("scenario=smoke data=missing.csv", ["missing.csv"]),
        ("smoke", ["KEY=VALUE"]),
        ("--lst", ["Did you mean '--list'"]),
        ("from=nowhere", ["nowhere"]),
    ],
)
def test_bad_input_exits_2_and_makes_no_directory(arguments, named, capsys, tmp_path):
    assert main(arguments.split()) == 2
    message = capsys.readouterr().err
    assert [words for words in named if words not in message] == []
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    ["--help", "--list", "scenario=smoke --cfg", "scenario=smoke defense=dp_sgd train.rounds=0"],
)
def test_settings_are_checked_without_heavy_imports(arguments):
    script = f"""
import sys
from fedmm_audit.cli import main
main({arguments.split()})
sys.exit(" ".join({{"torch", "pandas", "scipy", "matplotlib"}} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "files", [{"notes.txt": "mine"}, {"config.yaml": "mine: 1"}, {"results.csv": "1"}]
)
def test_a_directory_with_other_files_is_left_alone(tmp_path, files, capsys):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert main(["scenario=smoke", f"out={tmp_path}"]) == 2
    assert "Name a new folder" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_version_and_list(capsys):
    assert main(["--version"]) == main(["--list"]) == 0
    output = capsys.readouterr().out
    assert all(
        word in output for word in (__version__, "dlg_vs_pruning", "hapt", "secagg", "adaptive")
    )


def test_the_cache_is_private_and_clearing_it_spares_other_files(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    entry = Cache.from_root(tmp_path).get_or_build(
        "kind", "key", lambda directory: (directory / "file").touch()
    )
    assert [path.stat().st_mode & 0o077 for path in (entry / "file", entry, entry.parents[1])] == [
        0,
        0,
        0,
    ]
    assert main(["--clear-cache", f"cache={tmp_path}"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_an_unexpected_exception_is_no_gate_outcome(monkeypatch, capsys):
    monkeypatch.setattr("fedmm_audit.api.redraw", lambda *_: 1 / 0)
    assert main(["from=run"]) == 4
    assert "ZeroDivisionError" in capsys.readouterr().err
