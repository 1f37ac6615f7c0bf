"""Every block and command of the manual. docs/architecture.md says which are only validated."""

import ast
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fedmm_audit import audit
from fedmm_audit.cache import Cache
from fedmm_audit.cli import main
from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.policy import load_policy
from fedmm_audit.config.presets import find_presets, parse_yaml
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data import manifest
from fedmm_audit.data.prepare import prepare
from manual_pages import ROOT, SHELLS, blocks, commands, spans

pytestmark = pytest.mark.usefixtures("example_directory")

CI = (ROOT / ".ci" / "run").read_text() + (ROOT / "scripts" / "test").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
AUDITS = [words for words in commands() if Path(words[0]).name == "fedmm-audit"]
SHRUNK_AWAY = {"train.rounds", "seeds", "workers", "out", "cache"}
"""Keys that leave a shipped scenario as tests/runner/test_audit.py already runs it."""
DOWNLOADS = "data.root", "data.features.", "model.speech", "model.pretrained"


def test_every_block_is_of_a_kind_that_is_tested():
    tested = {*SHELLS, "python", "yaml", "csv", "latex", "text"}  # text is only output
    assert [str(block) for block in blocks() if block.language not in tested] == []
    assert all(map(blocks, ("", "python", "yaml", "csv")))


@pytest.mark.parametrize("words", AUDITS, ids=shlex.join)
def test_audit_commands(words, capsys):
    flags = [word for word in words[1:] if "=" not in word]
    settings = dict(word.split("=", 1) for word in words[1:] if "=" in word)
    if "from" in settings:
        settings["from"] = audit("my_scenario.yaml").folder
    if "captured.folder" in settings:
        _capture_a_client(Path(settings["captured.folder"]))
    if "data.root" in settings:
        Path(settings["data.root"]).mkdir()
    if settings.get("data") == "my/clips.csv":
        Path("my/clips.csv").write_text("audio,transcript\n")
    if "--clear-cache" in flags:
        settings["cache"] = "spare"
    if settings.get("cluster", "local") != "local":
        settings["cluster"] = "127.0.0.1:6379"
    if "scenario" in settings and _is_only_validated(words, settings):
        flags = ["--cfg"]

    status = main([*flags, *(f"{key}={value}" for key, value in settings.items())])
    output = capsys.readouterr()
    # A shrunk run may well fail its gate, or leave it undecided.
    assert status in ((0, 1, 3) if "gate" in settings and not flags else (0,)), output.err
    assert output.out if flags else Path(re.search("Report: (.*)", output.out)[1]).is_file()


def _is_only_validated(words, settings):
    others = {
        key
        for key, value in settings.items()
        if key not in {"scenario", *SHRUNK_AWAY} and (key, value) != ("data", "my/manifest.csv")
    }
    runs_elsewhere = settings["scenario"] in find_presets("scenarios") and not others
    in_full_by_ci = f"fedmm-audit {shlex.join(words[1:])} " in CI
    needs_more = any(key.startswith((*DOWNLOADS, "cluster", "device")) for key in settings)
    return runs_elsewhere or in_full_by_ci or needs_more


def _capture_a_client(directory):
    """One step of `my_model:Net` on the first client's records."""
    data = prepare(DataSettings(name="manifest.csv"), Cache.from_root(None), captured=["0"])
    model = runpy.run_path("my_model.py")["Net"](data.schema)
    records = data.open().take(data.clients[0])
    inputs = records.values | {f"{name}_length": array for name, array in records.lengths.items()}
    directory.mkdir()
    torch.save(model.state_dict(), directory / "0.before.pt")
    logits = model({name: torch.from_numpy(array) for name, array in inputs.items()})
    torch.nn.functional.cross_entropy(logits, torch.from_numpy(records.labels)).backward()
    torch.optim.SGD(model.parameters(), lr=0.02).step()
    torch.save(model.state_dict(), directory / "0.after.pt")


@pytest.mark.parametrize("words", sorted(set(commands()) - set(AUDITS)), ids=shlex.join)
def test_other_commands_name_what_ci_installs_or_what_the_checkout_has(words):
    match Path(words[0]).name.rstrip("3"), *words[1:]:
        case "pip", "install", *wanted:
            assert [word for word in wanted if not _ci_installs(word)] == []
        case "python", "-m", "venv", _:
            assert shlex.join(words) in CI
        case "python", script, *arguments:
            path = ROOT / script
            source = (path / "__main__.py" if path.is_dir() else path).read_text()
            options = [word for word in arguments if word.startswith("--")]
            assert [option for option in options if f'"{option}"' not in source] == []
        case _:
            assert words[0] in ("scripts/test", ".ci/run"), "Teach this test, or fence it as text."


def _ci_installs(word):
    extras = PROJECT["optional-dependencies"]
    if named := re.fullmatch(r"(?:\.|fedmm-audit)\[(.*)\]", word):
        return set(named[1].split(",")) <= {"dev", *re.findall(r"\w+", extras["dev"][0])}
    installs = [shlex.split(line) for line in CI.splitlines() if "pip install" in line]
    dev_packages = (requirement.partition(">=")[0] for requirement in extras["dev"])
    return word in {".", *dev_packages, *(argument for line in installs for argument in line)}


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_yaml_loads_as_a_policy_or_a_scenario(block):
    file = Path("block.yaml")
    file.write_text(block.text)
    if "rules" in parse_yaml(block.text, str(block)):
        assert load_policy(file).rules
    else:
        assert load_scenario(file).variants


@pytest.mark.parametrize("block", blocks("csv"), ids=str)
def test_manifests_load(block):
    Path("block.csv").write_text(block.text)
    table = pd.read_csv("block.csv")
    for image_path in map(Path, table.get("image", ())):
        image_path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.zeros((8, 8), np.uint8)).save(image_path)
    assert len(manifest.load_corpus(DataSettings(name="block.csv"), print).labels) == len(table)


@pytest.mark.parametrize("block", blocks("latex"), ids=str)
def test_latex_reads_files_that_a_run_writes(block):
    audit("my_scenario.yaml", {"out": "run"})
    files = re.findall(r"\{(run/.*?)\}", block.text)
    assert files
    assert [file for file in files if not Path(file).is_file()] == []


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python_runs_and_its_classes_work_as_the_page_uses_them(block):
    Path("block.py").write_text(block.text)
    defined = runpy.run_path("block.py")
    for name, test in defined.items():
        if name.startswith("test_"):
            test()
    for node in ast.parse(block.text).body:
        if isinstance(node, ast.ClassDef):
            pattern = rf"([\w.]+)=((\w+):{node.name})"
            uses = [use for span in spans(block.page) if (use := re.fullmatch(pattern, span))]
            assert uses, f"The page never says `KEY=module:{node.name}`."
            key, plugin, module = uses[0].groups()
            Path(f"{module}.py").write_text(block.text)
            Path("bare.yaml").write_text("{data: clipart_singles, attacks: [adaptive]}")
            result = audit(
                "bare.yaml", {key: plugin} | ({"membership": "client"} if key == "attacks" else {})
            )
            assert plugin in (result.folder / "config.yaml").read_text()
            assert result.table.query("metric == 'accuracy'").value.between(0, 1).all()
