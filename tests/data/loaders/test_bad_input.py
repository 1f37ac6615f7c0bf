import re
import shutil
import subprocess
import sys

import pytest

from fedmm_audit.data.loaders import NAMES
from fedmm_audit.errors import InputError

TABLES = [
    ("hapt", "RawData/labels.txt"),
    ("hapt", "RawData/gyro_exp02_user02.txt"),
    ("uci_har", "UCI HAR Dataset/test/y_test.txt"),
    ("uci_har", "UCI HAR Dataset/test/subject_test.txt"),
    ("uci_har", "UCI HAR Dataset/train/Inertial Signals/body_gyro_y_train.txt"),
    ("ku_har", "8.Jump/1003_A_1.csv"),
    ("mnist", "t10k-images-idx3-ubyte.gz"),
    ("mnist", "train-labels.idx1-ubyte"),
    ("meld", "MELD.Raw/dev_sent_emo.csv"),
    ("crema_d", "processedResults/summaryTable.csv"),
    ("crema_d", "VideoDemographics.csv"),
    ("ucf101", "ucf101_val_split_1_rawframes.txt"),
    ("hateful_memes", "dev_seen.jsonl"),
    ("crisis_mmd", "CrisisMMD_v2.0/crisismmd_datasplit_all/task_humanitarian_text_img_dev.tsv"),
]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "smartwatch"])
def test_an_absent_dataset_says_where_to_get_it_and_its_layout(load_dataset, tmp_path, name):
    for root, problem in [
        (None, "not set"),
        (tmp_path / "no", "not exist"),
        (tmp_path, "Found no"),
    ]:
        with pytest.raises(InputError, match=f"{problem}.* Get .+ from .+ Expected layout: .+"):
            load_dataset(name, root)


def test_a_misspelt_name_gets_a_suggestion(load_dataset):
    with pytest.raises(InputError, match="Did you mean 'uci_har'"):
        load_dataset("uci-har")


@pytest.mark.parametrize(
    ("name", "fold", "limit"),
    [
        ("crema_d", 6, "folds 1 to 5"),
        ("ku_har", 6, "folds 1 to 5"),
        ("ucf101", 4, "folds 1 to 3"),
        ("hapt", 2, "only one split"),
        ("smartwatch", 2, "only one split"),
    ],
)
def test_a_fold_out_of_range_is_rejected(load_dataset, name, fold, limit):
    with pytest.raises(InputError, match=f"data.fold is {fold}, but {name} has {limit}"):
        load_dataset(name, fold=fold)


@pytest.mark.parametrize(("name", "file"), TABLES)
def test_a_malformed_file_is_named(load_dataset, write_dataset, name, file):
    path = write_dataset(name) / file
    for content in (b"", b"\xff\xfe\x00\x80" * 9, b"<html>Not found\n", b"[1, 2]\n", b"1.5 2\n"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"Cannot read .*{re.escape(path.name)}"):
            load_dataset(name, path.parents[file.count("/")])


@pytest.mark.parametrize(
    ("name", "file", "old", "new", "message"),
    [
        (
            "hapt",
            "labels.txt",
            "401 591",
            "401 601",
            r"user01\.txt: labels\.txt names rows 401-601",
        ),
        ("hapt", "acc_exp01*", "20 20.1 20.2", "20 20.1", r"user01\.txt.*missing or not finite"),
        ("uci_har", "y_test.txt", "1", "9", r"y_test\.txt: unknown activity '9'"),
        ("uci_har", "y_test.txt", "1\n", "", r"y_test\.txt: it has 5 rows"),
        ("meld", "test_sent_emo.csv", "Season", "Year", r"emo\.csv: it has no column 'Season'"),
        ("hateful_memes", "test_seen.jsonl", '"label"', '"l"', r"test_seen\.jsonl: line 1 "),
        ("hateful_memes", "train.jsonl", "img/", "../", r"train\.jsonl: .*leads out"),
        ("crisis_mmd", "*train.tsv", "vehicle_", "", r"train\.tsv: unknown label_image 'damage'"),
    ],
)
def test_a_bad_entry_is_explained(load_dataset, write_dataset, name, file, old, new, message):
    root = write_dataset(name)
    (path,) = root.rglob(file)
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(InputError, match=message):
        load_dataset(name, root)


def test_missing_media_are_listed_together(load_dataset, write_dataset):
    root = write_dataset("hateful_memes")
    for name in ("train3.png", "test_seen0.png"):
        (root / "img" / name).unlink()
    with pytest.raises(InputError, match=r"Missing: .*train3\.png, .*test_seen0\.png\. Get"):
        load_dataset("hateful_memes", root)


def test_only_the_modalities_in_use_need_their_files(load_dataset, write_dataset):
    root = write_dataset("crema_d")
    shutil.rmtree(root / "VideoFlash")
    for choice in ("audio", 0, "0"):
        assert len(load_dataset("crema_d", root, modalities=[choice]).labels) == 14
    with pytest.raises(InputError, match=r"\.flv and 9 more"):
        load_dataset("crema_d", root)


def test_loading_does_not_import_torch():
    script = "import sys, fedmm_audit.data.loaders; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
