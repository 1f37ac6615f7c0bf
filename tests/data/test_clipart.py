import pickle
import subprocess
import sys

import numpy as np
import pytest

from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings
from fedmm_audit.data import clipart
from fedmm_audit.data.prepare import prepare


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return Cache.from_root(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def dataset(shared_cache):
    return prepare(DataSettings(), shared_cache)


def test_schema(dataset):
    image, text = dataset.schema.modalities
    assert (image.form, image.shape) == ("pixels", (3, 32, 32))
    assert (text.form, text.shape, len(text.vocabulary)) == ("tokens", (16,), 2048)
    assert (text.vocabulary[0], text.vocabulary[-1]) == ("", "#127")
    assert len(dataset.schema.classes) == 12
    assert dataset.public
    assert dataset.subjects is None


def test_records_are_the_shipped_images(dataset):
    shipped = clipart.load_corpus().sources["image"].items
    stored = dataset.open().values["image"]
    assert np.array_equal(np.rint(stored * 255).transpose(0, 2, 3, 1), shipped)


def test_every_record_has_one_split(dataset):
    rows = np.concatenate([*dataset.clients, dataset.dev, dataset.test, dataset.aux])
    assert sorted(rows) == list(range(len(dataset.open())))


def test_aux_creators_appear_nowhere_else(dataset):
    creators = np.array(clipart.load_corpus().clients)
    assert not set(creators[dataset.aux]) & set(np.delete(creators, dataset.aux))
    assert len(dataset.aux_clients) == round(0.15 * len(set(creators)))
    assert len(dataset.aux) / len(creators) == pytest.approx(0.15, abs=0.025)


def test_most_clients_hold_one_record(dataset):
    assert np.mean([len(client) == 1 for client in dataset.clients]) > 0.5


def test_partitions_share_an_entry_but_not_a_digest(dataset, shared_cache):
    other = prepare(DataSettings(partition="iid"), shared_cache)
    assert other.directory == dataset.directory
    assert np.array_equal(other.test, dataset.test)
    assert other.digest != dataset.digest


def test_a_dataset_is_small_enough_for_workers(dataset):
    assert len(pickle.dumps(dataset)) < 100_000


def test_no_email_address_is_shipped():
    assert "@" not in (clipart.SAMPLE_DIRECTORY / "records.csv").read_text(encoding="utf-8")


def test_another_process_agrees_without_heavy_imports(dataset):
    script = """
import sys
from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.prepare import prepare
print(prepare(DataSettings(), Cache.from_root(None)).digest)
print(*{"torch", "transformers", "sklearn", "pandas"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [dataset.digest]
