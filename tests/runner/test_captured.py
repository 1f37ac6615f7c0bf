"""Updates made by plain PyTorch, as a real client's are."""

import inspect
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy.ndimage import gaussian_filter

import own_models
from fedmm_audit import InputError, audit
from fedmm_audit.cache import Cache
from fedmm_audit.config.presets import parse_yaml
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.runner import captured_check
from fedmm_audit.runner.captured_job import check_update
from fedmm_audit.runner.captured_update import read_captured_update

SETTINGS = {
    "data": {"name": "manifest.csv", "image_size": 8},
    "captured.folder": "saved",
    "model.architecture": "own_models:Small",
    "train.lr": 0.05,
    "attacks": [{"name": "adaptive", "steps": 80, "prior_steps": 0, "matching_steps": 10}],
    "workers": 1,
}
WRITERS = {
    ".npz": lambda weights, path: np.savez(path, *weights.values()),
    ".pt": torch.save,
    ".safetensors": save_file,
}


@pytest.fixture(autouse=True)
def _three_clients_captured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(own_models.__file__, tmp_path)
    Path("saved").mkdir()
    noise = gaussian_filter(np.random.default_rng(0).normal(size=(30, 8, 8, 3)), (0, 1, 1, 0))
    images = (255 * (0.5 + noise).clip(0, 1)).astype(np.uint8)
    for row, image in enumerate(images):
        Image.fromarray(image).save(f"{row}.png")
    rows = [{"image": f"{n}.png", "label": n % 2, "client": f"phone.{n}"} for n in range(30)]
    pd.DataFrame(rows).to_csv("manifest.csv", index=False)
    for row, (suffix, write) in enumerate(WRITERS.items(), 7):
        torch.manual_seed(row)
        model = own_models.Small()
        write(model.state_dict(), f"saved/phone.{row}.before{suffix}")
        inputs = {"image": torch.from_numpy(images[row, None] / np.float32(255)).movedim(3, 1)}
        torch.nn.functional.cross_entropy(model(inputs), torch.tensor([row % 2])).backward()
        torch.optim.SGD(model.parameters(), lr=0.05).step()
        write(model.state_dict(), f"saved/phone.{row}.after{suffix}")


def capture_client(make_optimizer, steps=1, convert=torch.clone, model=None, dtype=torch.float32):
    """Train `phone.3` on weights of `dtype`, save `convert` of them, and return the settings."""
    torch.manual_seed(0)
    model = (model or own_models.Small)().to(dtype).float()
    optimizer = make_optimizer(model.parameters())
    image = torch.from_numpy(np.array(Image.open("3.png")) / np.float32(255)).movedim(2, 0)
    torch.save({name: convert(value) for name, value in model.state_dict().items()}, "before.pt")
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model({"image": image[None]})
        torch.nn.functional.cross_entropy(logits, torch.tensor([1])).backward()
        optimizer.step()
        model.to(dtype).float()
    torch.save({name: convert(value) for name, value in model.state_dict().items()}, "after.pt")
    pair = {"before": "before.pt", "after": "after.pt", "client": "phone.3"}
    return SETTINGS | {"captured.folder": None, "captured": pair}


def run_check(settings):
    """Run the job that checks the update in this process, and return the update."""
    setup = load_scenario("captured_update", settings).variants[-1].setup
    (pair,) = setup.captured.find_pairs()
    data = prepare(setup.data, Cache.from_root(None), captured=[pair.client])
    check_update(Path(), None, setup, data, pair)
    return read_captured_update(setup, data, pair)


def get_row(result, metric):
    (row,) = result.table[result.table.metric == metric].itertuples()
    return row


def test_a_directory_of_pairs_is_reconstructed_and_gated():
    Path("policy.yaml").write_text("rules: [{metric: psnr, max_over_baseline: 1}]")
    result = audit("captured_update", SETTINGS | {"gate": "policy.yaml"})
    (row,) = result.table.query("metric == 'psnr'").itertuples()
    assert (row.n, row.gain > 5, result.exit_status) == (3, True, 1)
    assert not (result.folder / "examples.json").exists()


def test_one_near_copy_is_a_leak_with_its_score():
    Path("policy.yaml").write_text("rules: [{metric: psnr, max_over_baseline: 2}]")
    pair = {"before": "saved/phone.7.before.npz", "after": "saved/phone.7.after.npz"}
    settings = SETTINGS | {"captured.folder": None, "captured": pair | {"client": "phone.7"}}
    result = audit("captured_update", settings | {"gate": "policy.yaml"})
    (row,) = result.table.query("metric == 'psnr'").itertuples()
    assert (row.n, row.verdict, result.exit_status) == (1, "leak", 1)
    assert f"PSNR {row.value:.1f} dB" in result.findings[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"train.lr": 0.025}, r"cosine is 1\.000, .* 2 times as long.* with train.lr=0.05\."),
        ({"captured.folder": "."}, "holds no files like"),
        ({"attacks": ["lira"]}, "rules out lira"),
    ],
)
def test_a_wrong_description_is_rejected(changes, cause):
    with pytest.raises(InputError, match=cause):
        audit("captured_update", SETTINGS | changes)


def test_without_true_records_guesses_are_shown_only_on_request():
    pair = {"before": "saved/phone.7.before.npz", "after": "saved/phone.7.after.npz", "records": 1}
    settings = SETTINGS | {"captured.folder": None, "captured": pair}
    with pytest.raises(InputError, match=r"report\.examples=true"):
        audit("captured_update", settings)
    result = audit("captured_update", settings | {"report.examples": True})
    assert "not scored" in result.report.read_text()
    assert set(result.table.verdict) == {"untested"}


@pytest.fixture(autouse=True)
def _short_diagnosis(monkeypatch):
    monkeypatch.setattr(captured_check, "_STEP_COUNTS", (1, 2, 3))


SGD = partial(torch.optim.SGD, lr=0.05)
ADAM = partial(torch.optim.Adam, lr=1e-3)


@pytest.mark.parametrize(
    ("optimizer", "steps", "cause"),
    [
        (SGD, 3, "train.epochs=3"),
        (partial(torch.optim.Adam, lr=0.05), 1, "train.local_optimizer=adam"),
        (ADAM, 2, "train.local_optimizer=adam train.epochs=2 train.lr=0.001"),
        (
            partial(torch.optim.AdamW, lr=1e-3),
            1,
            "train.local_optimizer=adamw train.weight_decay=0.01 train.lr=0.001",
        ),
    ],
)
def test_the_error_names_settings_that_reproduce_the_update(optimizer, steps, cause):
    settings = capture_client(optimizer, steps)
    with pytest.raises(InputError, match=rf"reproduced with {cause}\.$"):
        run_check(settings)
    run_check(settings | parse_yaml(cause.replace("=", ": ").replace(" train", "\ntrain"), "cause"))


def test_the_error_names_momentum():
    settings = capture_client(partial(SGD, momentum=0.9), 3) | {"train.epochs": 3}
    with pytest.raises(InputError, match=r"reproduced with train.momentum=0.9\.$"):
        run_check(settings)


def test_the_error_names_the_precision_of_training():
    settings = capture_client(partial(SGD, lr=0.002), 10, dtype=torch.bfloat16)
    settings |= {"train.lr": 0.002, "train.epochs": 10}
    with pytest.raises(InputError, match=r"reproduced with captured.training_dtype=bfloat16\.$"):
        run_check(settings)
    run_check(settings | {"captured.training_dtype": "bfloat16"})


@pytest.mark.parametrize(
    "changes",
    [
        {"captured.client": "phone.5"},
        {"defense": "pruning"},
        {"defense": {"name": "gaussian", "deviation": 0.1}},
    ],
    ids=str,
)
def test_other_records_and_an_absent_defense_are_not_blamed_on_training(changes):
    with pytest.raises(InputError, match="`defense` describes what the client did"):
        run_check(capture_client(SGD) | changes)


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.half, torch.Tensor.bfloat16, lambda tensor: tensor.bfloat16().float()],
    ids=["float16", "bfloat16", "bfloat16 cast back"],
)
def test_rounding_bounds_hold_the_exact_update_but_not_another_rate(convert):
    exact = run_check(capture_client(SGD)).update
    settings = capture_client(SGD, convert=convert)
    captured = run_check(settings)
    below, above = captured.compute_rounding_bounds(1, "float32")
    assert (captured.update - exact).norm() > 1e-3 * exact.norm()
    assert (exact >= captured.update - below).all()
    assert (exact <= captured.update + above).all()
    with pytest.raises(InputError, match=r"reproduced with train.lr=0.0(49|5)"):
        run_check(settings | {"train.lr": 0.1})


def test_a_half_precision_update_is_reconstructed():
    settings = capture_client(SGD, convert=torch.Tensor.bfloat16, dtype=torch.bfloat16)
    row = get_row(audit("captured_update", settings), "psnr")
    assert row.gain > 5
    assert "inexact_gradient" in row.limitations


def test_an_adam_update_gives_its_label_and_no_failure_counts():
    settings = capture_client(ADAM) | {"train.local_optimizer": "adam", "train.lr": 1e-3}
    result = audit("captured_update", settings)
    assert get_row(result, "label_overlap").value == 1
    assert "adaptive_optimizer" in get_row(result, "psnr").limitations


class FrozenFirst(own_models.Small):
    def __init__(self, schema=None):
        super().__init__()
        self.first.requires_grad_(False)


def test_tensors_that_were_not_sent_come_from_the_checkpoint():
    settings = capture_client(SGD, model=FrozenFirst)
    Path("frozen.py").write_text(f"import own_models\n{inspect.getsource(FrozenFirst)}")
    settings |= {"model.architecture": "frozen:FrozenFirst"}
    expected = run_check(settings).update
    shutil.copy("before.pt", "base.pt")
    for path in ("before.pt", "after.pt"):
        torch.save([v for name, v in torch.load(path).items() if "first" not in name], path)
    assert torch.equal(run_check(settings | {"model.checkpoint": "base.pt"}).update, expected)
    torch.save(FrozenFirst().state_dict(), "base.pt")
    with pytest.raises(InputError, match="does not give the update"):
        run_check(settings | {"model.checkpoint": "base.pt"})
