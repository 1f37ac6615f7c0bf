"""A reader's working directory, in which every audit is shrunk."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedmm_audit import api
from fedmm_audit.config.presets import to_yaml
from fedmm_audit.config.scenario import load_scenario
from manual_pages import ROOT

_LEAST_EFFORT = {"steps": 2, "prior_steps": 0, "canaries": 100, "bins": 16}
_FILES = {
    "policy.yaml": "rules: [{variant: private, metric: epsilon, max: 4}]",
    "my_scenario.yaml": "{extends: ci_regression, variants: {private: {defense: dp_fedavg}}}",
}
_CLIPPED_LAPLACE = """

class ClippedLaplace(Defense):
    def client_update(self, update, context):
        noise = context.randomness.laplace(0, 10, len(update)).astype("float32")
        return update * (0.05 / update.norm(p=1).clamp(min=0.05)) + torch.from_numpy(noise)
"""


@pytest.fixture(scope="session")
def _readers_files(tmp_path_factory):
    """The examples, and the files that the manual takes a reader to have."""
    directory = shutil.copytree(ROOT / "examples", tmp_path_factory.mktemp("reader") / "files")
    shutil.copytree(ROOT / "examples", directory / "examples")
    for name, text in _FILES.items():
        (directory / name).write_text(text)
    with (directory / "my_defense.py").open("a") as file:
        file.write(_CLIPPED_LAPLACE)

    (directory / "my").mkdir()
    rng, rows = np.random.default_rng(0), np.arange(60)
    for row in rows:
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(directory / f"my/{row}.png")
    table = pd.DataFrame({"label": rows % 2, "client": rows // 2, "attr_side": rows // 2 % 2})
    table["image"] = [f"{row}.png" for row in rows]
    table["text"] = [f"word{row % 7} word{row % 5}" for row in rows]
    table.to_csv(directory / "my" / "manifest.csv", index=False)
    table.assign(image="my/" + table.image).to_csv(directory / "manifest.csv", index=False)
    return directory


@pytest.fixture
def example_directory(_readers_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(_readers_files, tmp_path / "reader"))
    monkeypatch.setattr(api, "load_scenario", _load_shrunk)


def _load_shrunk(source, overrides):
    """The scenario must be valid as written. Its data, defenses and attacks stay."""
    written = load_scenario(source, overrides)
    settings, execution = written.resolved, written.execution
    settings["train"] |= {"rounds": 2, "evaluations": 1, "clients_per_round": 4}
    settings["model"] |= {"hidden": 8, "filters": [4, 4, 4], "image_filters": [2, 4]}
    settings["victims"] |= {"rounds": [1], "bands": {"1": 1, "2-4": 1}}
    settings["attacks"] = [
        attack
        | {key: value for key, value in _LEAST_EFFORT.items() if key in attack}
        | ({"shadows": 4 if "online" in attack else 8} if "shadows" in attack else {})
        for attack in settings["attacks"]
    ]
    settings["seeds"] = [0]
    if not execution.gate:
        label, last = settings["variants"].popitem()
        settings["variants"] = {label: _last_of_sweeps(last)}
    Path("shrunk.yaml").write_text(to_yaml(settings))
    return replace(
        load_scenario("shrunk.yaml"), execution=execution.model_copy(update={"workers": 1})
    )


def _last_of_sweeps(node):
    if isinstance(node, list):
        return [_last_of_sweeps(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "sweep" in node:
        return {"sweep": node["sweep"][-1:]}
    return {key: _last_of_sweeps(value) for key, value in node.items()}
