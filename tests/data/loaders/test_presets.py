"""From each preset to arrays."""

from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.training import ModelSettings, TrainSettings
from fedmm_audit.data.loaders import NAMES
from fedmm_audit.data.prepare import prepare, prepare_corpus

PRESETS = Path(__file__).parents[3] / "datasets"
WIDTH = 8


def read_preset(name):
    return YAML(typ="safe").load(PRESETS / f"{name}.yaml")


@pytest.fixture(scope="module")
def tiny_features(tmp_path_factory):
    """Frozen models with random weights, in place of the published ones."""
    import transformers

    image_model, text_model = tmp_path_factory.mktemp("image"), tmp_path_factory.mktemp("text")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=8, **sizes)
    transformers.ViTModel(config).save_pretrained(image_model)
    (image_model / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}'
    )
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "line", "tweet", "train", "test"]
    config = transformers.BertConfig(vocab_size=len(vocabulary), intermediate_size=8, **sizes)
    transformers.BertModel(config).save_pretrained(text_model)
    (text_model / "vocab.txt").write_text("\n".join(vocabulary))
    return {"image": str(image_model), "video": str(image_model), "text": str(text_model)}


@pytest.mark.parametrize("name", NAMES)
def test_each_dataset_has_a_valid_described_preset(name):
    values = read_preset(name)
    assert DataSettings(**values.pop("data")).name == name
    assert ModelSettings(**values.pop("model", {})).fusion == "attention"
    assert TrainSettings(**values.pop("train", {})).optimizer == "fedopt"
    assert not values
    description = (PRESETS / f"{name}.yaml").read_text().partition("\n")[0]
    assert description.startswith("# ")
    assert description.endswith(".")


# By modality: one record's shape, and the steps that the first record fills.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("uci_har", {"acc": ((128, 3), 128), "gyro": ((128, 3), 128)}),
        ("ku_har", {"acc": ((128, 3), 128), "gyro": ((128, 3), 128)}),
        ("mnist", {"image": ((1, 28, 28), 1)}),
        ("meld", {"audio": ((1000, 80), pytest.approx(26, abs=5)), "text": ((64, WIDTH), 9)}),
        ("crema_d", {"audio": ((600, 80), 23), "video": ((10, WIDTH), 3)}),
        ("ucf101", {"audio": ((500, 80), 11), "video": ((10, WIDTH), 2)}),
        ("mit10", {"audio": ((150, 80), 11), "video": ((8, WIDTH), 3)}),
        ("mit51", {"audio": ((150, 80), 11), "video": ((8, WIDTH), 1)}),
        ("hateful_memes", {"image": ((WIDTH,), 1), "text": ((64, WIDTH), 5)}),
        ("crisis_mmd", {"image": ((WIDTH,), 1), "text": ((64, WIDTH), 6)}),
    ],
)
def test_written_files_become_arrays(write_dataset, cache, tiny_features, name, expected):
    data = read_preset(name)["data"] | {"root": write_dataset(name)}
    data["partition"] = data.get("partition", {}) | {"clients": 2, "min_records": 1}
    data["features"] = tiny_features | ({"image": "pixels"} if name == "mnist" else {})
    dataset = prepare(DataSettings(**data), cache)
    records = dataset.open()
    actual = {m.name: (m.shape, records.lengths[m.name][0]) for m in dataset.schema.modalities}
    assert actual == expected
    assert all(np.isfinite(values).all() and values.any() for values in records.values.values())
    assert len(dataset.clients) >= 2
    assert len(dataset.test) > 0


@pytest.mark.parametrize("name", ["hapt", "motionsense", "smartwatch"])
def test_no_block_of_overlapping_windows_straddles_a_split(load_dataset, real_data, cache, name):
    corpus = load_dataset(name, None if name == "smartwatch" else real_data(name))
    dataset = prepare_corpus(corpus, DataSettings(**read_preset(name)["data"]), cache)
    parts = [np.concatenate(dataset.clients), dataset.dev, dataset.test, dataset.aux]
    blocks = [set(np.array(corpus.blocks)[rows]) for rows in parts]
    assert all(blocks)
    assert sum(map(len, blocks)) == len(set().union(*blocks)) == len(set(corpus.blocks))


def test_hapt_has_the_published_105_clients_without_public_data(real_data, shared_cache):
    data = read_preset("hapt")["data"] | {"root": real_data("hapt"), "aux_fraction": 0}
    assert len(prepare(DataSettings(**data), shared_cache).clients) == 105


def test_ptbxl_becomes_multi_label_arrays(real_data, shared_cache):
    data = read_preset("ptbxl")["data"] | {"root": real_data("ptbxl")}
    records = prepare(DataSettings(**data), shared_cache).open()
    assert records.values["limb"].shape == records.values["chest"].shape == (425, 1000, 6)
    assert records.labels.sum(axis=0).tolist() == [244, 37, 95, 89, 34]
