import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import wfdb

from fedmm_audit.data.loaders.archives import unpack_archive
from fedmm_audit.errors import InputError

UCI_HAR_TEST_SUBJECTS = {"2", "4", "9", "10", "12", "13", "18", "20", "24"}


def get_split_subjects(corpus, split):
    return {
        subject
        for subject, row_split in zip(corpus.subjects, corpus.splits, strict=True)
        if row_split == split
    }


def test_hapt_has_the_expected_windows_and_test_subjects(load_dataset, real_data):
    corpus = load_dataset("hapt", real_data("hapt"))
    assert corpus.sources["acc"].items.shape == (10_411, 128, 3)
    assert corpus.sources["gyro"].items.shape == (10_411, 128, 3)
    assert get_split_subjects(corpus, "test") == UCI_HAR_TEST_SUBJECTS
    assert len(get_split_subjects(corpus, "train") - UCI_HAR_TEST_SUBJECTS) == 21
    assert {label for (label,) in corpus.labels} == set(corpus.classes)


@pytest.mark.parametrize("name", ["hapt", "motionsense", "smartwatch"])
def test_windows_overlap_exactly_when_they_share_a_block(load_dataset, real_data, name):
    corpus = load_dataset(name, None if name == "smartwatch" else real_data(name))
    windows, blocks = corpus.sources["acc"].items, np.array(corpus.blocks)
    overlap = (windows[:-1, 64:] == windows[1:, :64]).all(axis=(1, 2))
    assert np.array_equal(overlap, blocks[:-1] == blocks[1:])
    assert len(set(zip(corpus.blocks, corpus.subjects, strict=True))) == len(set(corpus.blocks))


def test_motionsense_reads_the_archive_and_not_the_stray_files_beside_it(load_dataset, real_data):
    corpus = load_dataset("motionsense", real_data("motionsense"))
    assert len(corpus.labels) == 21_539
    assert len(set(corpus.blocks)) == 24 * 15
    genders = dict(zip(corpus.subjects, corpus.attributes["gender"], strict=True))
    assert Counter(genders.values()) == {"male": 14, "female": 10}
    sitting = corpus.sources["acc"].items[[label == ("sitting",) for label in corpus.labels]]
    assert np.median(np.linalg.norm(sitting, axis=-1)) == pytest.approx(1, abs=0.05)


@pytest.fixture
def ptbxl(real_data, shared_cache):
    return unpack_archive(real_data("ptbxl") / "ptbxl.tar.xz", shared_cache)


def test_ptbxl_signals_equal_the_wfdb_package(load_dataset, ptbxl):
    corpus = load_dataset("ptbxl", ptbxl)
    table = pd.read_csv(ptbxl / "ptbxl_database.csv")
    for row in (0, 255, 509):
        expected = wfdb.read_record(
            ptbxl / table["filename_lr"][row], layout="uniform"
        ).signals.values
        leads = np.hstack([corpus.sources[name].items[row] for name in ("limb", "chest")])
        np.testing.assert_allclose(leads, expected, atol=1e-6)


def test_ptbxl_keeps_certain_diagnoses_and_the_published_folds(load_dataset, real_data):
    corpus = load_dataset("ptbxl", real_data("ptbxl"))
    assert corpus.multi_label
    assert corpus.classes == ("NORM", "MI", "STTC", "CD", "HYP")
    assert corpus.labels[:2] == [("NORM",), ()]  # The second is normal with likelihood 80.
    assert Counter(map(len, corpus.labels)) == {0: 85, 1: 364, 2: 48, 3: 13}
    assert Counter(corpus.splits) == {"train": 363, "dev": 77, "test": 70}
    assert set(corpus.clients) == {"0", "1", "2", "3"}
    assert corpus.attributes["sex"][0] == "female"
    assert not get_split_subjects(corpus, "train") & get_split_subjects(corpus, "test")


def test_ptbxl_drops_small_sites_from_training_only(load_dataset, ptbxl, tmp_path):
    root = shutil.copytree(ptbxl, tmp_path / "ptbxl")
    table = pd.read_csv(root / "ptbxl_database.csv")
    table.loc[table.index[(table["site"] == 2) & (table["strat_fold"] <= 8)][:2], "site"] = None
    table.to_csv(root / "ptbxl_database.csv", index=False)
    corpus = load_dataset("ptbxl", root)
    counts = Counter(zip(corpus.clients, corpus.splits, strict=True))
    assert (counts["2", "train"], counts["2", "dev"], len(corpus.labels)) == (0, 5, 510 - 11)


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("records100/00000/00001_lr.dat", lambda old: old[:-24], "1000 samples"),
        ("records100/00000/00001_lr.dat", lambda old: b"\x01\x02" + old[2:], "checksums"),
        ("records100/00000/00001_lr.hea", lambda old: old.replace(b"dat 16", b"dat 212"), "16"),
        ("ptbxl_database.csv", lambda old: old.replace(b"{'NORM'", b"{{", 1), "scp_codes"),
    ],
)
def test_ptbxl_names_a_corrupt_file(load_dataset, ptbxl, tmp_path, name, damage, reason):
    path = shutil.copytree(ptbxl, tmp_path / "ptbxl") / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name}: .*{reason}"):
        load_dataset("ptbxl", tmp_path / "ptbxl")


def test_fsdd_tests_on_each_speakers_first_five_takes(load_dataset, real_data):
    corpus = load_dataset("fsdd", real_data("fsdd"))
    assert Counter(corpus.splits) == {"train": 2700, "test": 300}
    assert Counter(corpus.labels) == {(digit,): 300 for digit in "0123456789"}
    splits = dict(zip(corpus.locations, corpus.splits, strict=True))
    assert [splits[f"3_theo_{take}.wav"] for take in (4, 5, 40)] == ["test", "train", "train"]
    assert (
        get_split_subjects(corpus, "test")
        == get_split_subjects(corpus, "train")
        == set(corpus.clients)
    )
    assert len(set(corpus.attributes["accent"])) == 4


@pytest.mark.parametrize(("name", "file"), [("mnist", ""), ("mnist5k", "mnist_5k.csv.gz")])
def test_mnist_subset(load_dataset, real_data, name, file):
    corpus = load_dataset(name, real_data("mnist5k") / file)
    images = corpus.sources["image"].items
    assert (images.shape, images.dtype, images.max()) == ((5000, 28, 28), np.uint8, 255)
    assert Counter(corpus.labels) == {(digit,): 500 for digit in "0123456789"}
    ones = images[[label == ("1",) for label in corpus.labels]].mean(axis=0)
    assert ones[:, 14].sum() > 2 * ones[14].sum()  # Upright, so not transposed.


def test_crema_d_tables_give_votes_folds_and_demographics(load_dataset, real_data):
    corpus = load_dataset("crema_d", real_data("crema_d"), modalities=["audio"])
    votes = pd.read_csv(real_data("crema_d") / "processedResults/summaryTable.csv", index_col=1)
    expected = votes["MultiModalVote"][corpus.locations].tolist()
    assert [label[0].upper() for (label,) in corpus.labels] == expected
    assert len(expected) == 6
    assert (get_split_subjects(corpus, "test"), get_split_subjects(corpus, "train")) == (
        {"1001"},
        {"1050"},
    )
    assert set(corpus.attributes["sex"]) == {"male"}
    third = load_dataset("crema_d", real_data("crema_d"), modalities=["audio"], fold=3)
    assert get_split_subjects(third, "test") == {"1050"}


def test_a_partial_copy_without_the_folds_test_subjects_is_rejected(load_dataset, real_data):
    with pytest.raises(InputError, match="no usable record of the test split"):
        load_dataset("crema_d", real_data("crema_d"), modalities=["audio"], fold=5)


def test_meld_tables_give_clients_of_more_than_ten_lines(load_dataset, real_data):
    corpus = load_dataset("meld", real_data("meld"), modalities=["text"])
    pairs = zip(corpus.clients, corpus.splits, strict=True)
    assert Counter(client for client, split in pairs if split == "train") == {
        "Chandler, season 8": 15,
        "Joey, season 7": 13,
        "Rachel, season 3": 13,
        "Ross, season 3": 13,
        "Ross, season 9": 12,
    }
    assert Counter(corpus.splits) == {"train": 66, "dev": 234, "test": 256}


def test_uci_har_labels_give_the_published_split(load_dataset, real_data, tmp_path):
    for split, count in {"train": 7352, "test": 2947}.items():
        signals = tmp_path / split / "Inertial Signals"
        signals.mkdir(parents=True)
        for path in (real_data("uci_har_labels_only") / "UCI HAR Dataset" / split).iterdir():
            shutil.copyfile(path, tmp_path / split / path.name)
        for name in (f"{sensor}_{axis}" for sensor in ("acc", "gyro") for axis in "xyz"):
            (signals / f"body_{name}_{split}.txt").write_text((" 0" * 128 + "\n") * count)
    corpus = load_dataset("uci_har", tmp_path)
    assert Counter(corpus.splits) == {"train": 7352, "test": 2947}
    assert get_split_subjects(corpus, "test") == UCI_HAR_TEST_SUBJECTS
    assert len(get_split_subjects(corpus, "train")) == 21
    assert corpus.labels[0] == ("standing",)


def test_uci_har_without_signals_says_what_is_lacking(load_dataset, real_data):
    with pytest.raises(InputError, match=r"Found no train/Inertial Signals/.*C54S4K"):
        load_dataset("uci_har", real_data("uci_har_labels_only"))


def test_adult_has_the_published_counts(load_dataset, real_data):
    corpus = load_dataset("adult", real_data("adult"))
    assert Counter(corpus.splits) == {"train": 32_561, "test": 16_281}
    assert Counter(corpus.labels)[">50K",] == 11_687
    columns = corpus.sources["tabular"].columns
    assert Counter(column.kind for column in columns) == {"number": 6, "category": 8}
    assert (~np.isnan([column.values for column in columns]).any(0)).sum() == 45_222
