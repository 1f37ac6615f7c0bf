"""Odd data go through training, every kind of attack and the report."""

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from fedmm_audit import audit

ROWS = np.arange(48)
SETTINGS = {
    "data": {"name": "odd.csv", "image_size": 8},
    "train": {"rounds": 2, "evaluations": 1},
    "model": {"hidden": 8, "filters": [4, 4], "image_filters": [4, 4]},
    "attacks": [{"name": "adaptive", "steps": 2, "prior_steps": 0}, "loss", "fedmia"],
    "victims": {"rounds": [1], "bands": {"1": 2, "2-4": 1, "5-16": 1, "17+": 1}},
    "seeds": [0],
    "workers": 1,
}
TEXTS = ["", "word " * 20_000, "猫が好き", "قطة صغيرة", "बिल्ली", "🐈", "<b>=1+1</b>"]


def write_images():
    grey = np.random.default_rng(0).integers(0, 256, (9, 14), np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(grey).convert("P").save("palette.png", transparency=0)
    Image.fromarray(np.dstack([grey, ~grey, grey, grey.T.reshape(9, 14)])).save("clear.png")
    Image.fromarray(grey).save("turned.jpg", exif=turned)
    Image.new("1", (1, 1)).save("dot.png")
    return ["deep.png", "palette.png", "clear.png", "turned.jpg", "dot.png"]


def write_sounds():
    rng, shapes = np.random.default_rng(0), {8000: (900, 1), 44100: (6000, 2), 96000: (5, 6)}
    for rate, shape in shapes.items():
        soundfile.write(f"{rate}.wav", rng.uniform(-1, 1, shape), rate)
    soundfile.write("silent.wav", np.zeros(2000), 16000)
    return [*(f"{rate}.wav" for rate in shapes), "silent.wav"]


def write_signals():
    wave = np.sin(np.arange(24.0)).reshape(12, 2)
    made = {"flat": np.ones((9, 2)), "half_flat": wave * [1, 0], "pair": wave[:2], "": wave * 1e30}
    for name, values in made.items():
        np.save(f"signal_{name}.npy", values)
    return [f"signal_{name}.npy" for name in made]


def write_plain_data():
    texts = [f"word{row} common" for row in ROWS]
    return pd.DataFrame({"label": ROWS % 2, "client": (ROWS**0.8).astype(int), "text": texts})


def write_odd_data():
    """With clients of one record, a class that only the test split has, and copies in it."""
    splits = np.resize(["train", "train", "train", "test", "train", "aux"], len(ROWS))
    media = {
        "text": TEXTS,
        "image": write_images(),
        "audio": write_sounds(),
        "signal": ["", *write_signals()],
    }
    columns = {name: np.resize(cells, len(ROWS))[ROWS % 32] for name, cells in media.items()}
    return write_plain_data().assign(
        split=splits, label=ROWS % 2 + 2 * (splits == "test"), **columns
    )


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("odd"))
        write_odd_data().to_csv("odd.csv", index=False)
        write_plain_data().assign(client="alone").to_csv("one_client.csv", index=False)
        write_plain_data().assign(label="only").to_csv("one_class.csv", index=False)
        variants = {name: {"data": f"{name}.csv"} for name in ("one_client", "one_class")}
        return audit("smoke", SETTINGS | {"variants": variants})


@pytest.mark.parametrize("variant", ["none", "one_client", "one_class"])
def test_every_figure_is_finite_and_every_modality_was_attacked(result, variant):
    variant_rows = result.table[result.table.variant == variant]
    assert variant_rows[variant_rows.metric == "accuracy"].value.between(0, 1).tolist() == [True]
    measured = variant_rows[variant_rows.attack.notna() & (variant_rows.n > 0)]
    assert np.isfinite(measured[["value", "baseline", "gain"]].to_numpy(float)).all()
    assert set(measured.modality) == set(variant_rows[variant_rows.attack.notna()].modality)
    assert set(measured.attack) == {"adaptive", "loss", "fedmia"}


def test_a_model_with_nothing_to_learn_is_not_cleared(result):
    assert "no_leak_found" not in set(result.table[result.table.variant == "one_class"].verdict)


@pytest.mark.parametrize(
    "caution", ["one class", "no client holds", "Aux records that are copies of a training record"]
)
def test_the_report_says_what_may_mislead(result, caution):
    assert caution in result.report.read_text()
