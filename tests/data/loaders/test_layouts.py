from collections import Counter

import numpy as np
import pytest
from sklearn.model_selection import KFold

from fedmm_audit.data.loaders import smartwatch
from fedmm_audit.data.loaders.protocol import select_fold_subjects
from fedmm_audit.errors import InputError


def filter_by_split(corpus, values, split):
    return [
        value for value, row_split in zip(values, corpus.splits, strict=True) if row_split == split
    ]


def test_uci_har_stacks_axes_and_blocks_each_bout(load_dataset, write_dataset):
    corpus = load_dataset("uci_har", write_dataset("uci_har"))
    np.testing.assert_allclose(corpus.sources["acc"].items[0, 7], [7.0, 7.1, 7.2])
    np.testing.assert_allclose(corpus.sources["gyro"].items[0, 7], [7.3, 7.4, 7.5])
    assert corpus.blocks[:7] == ["1", "1", "2", "2", "3", "4", "5"]
    assert set(filter_by_split(corpus, corpus.subjects, "test")) == {"2"}


def test_hapt_counts_rows_from_one_inclusively_and_skips_transitions(load_dataset, write_dataset):
    corpus = load_dataset("hapt", write_dataset("hapt"))
    assert corpus.sources["acc"].items[:3, 0, 0].tolist() == [10, 74, 400]
    assert corpus.labels[:3] == [("standing",), ("standing",), ("sitting",)]
    assert corpus.subjects == list("111222333")


def test_ku_har_windows_span_all_256_rows(load_dataset, write_dataset):
    corpus = load_dataset("ku_har", write_dataset("ku_har"))
    acc, gyro = (corpus.sources[name].items for name in ("acc", "gyro"))
    np.testing.assert_allclose(acc[1, :, 0], np.arange(256, 512, 2) + 0.1)
    np.testing.assert_allclose(np.r_[acc[0, 0], gyro[0, 0]], [0.1, 0.2, 0.3, 0.5, 0.6, 0.7])
    assert len({label for (label,) in corpus.labels}) == 8


def test_ku_har_folds_and_left_out_subjects(load_dataset, write_dataset):
    root = write_dataset("ku_har")
    first, last = load_dataset("ku_har", root), load_dataset("ku_har", root, fold=5)
    assert set(filter_by_split(first, first.subjects, "test")) == {"1001", "1002"}
    assert set(filter_by_split(first, first.subjects, "train")) == {"1003", "1004", "1005"}
    assert filter_by_split(last, last.subjects, "test") == ["1006"] * 8  # Too small only to train.


def test_folds_equal_unshuffled_k_fold():
    actors = np.arange(1001, 1092).astype(str)
    expected = [set(actors[test]) for _, test in KFold(5).split(actors)]
    assert [select_fold_subjects(actors[::-1], fold) for fold in range(1, 6)] == expected


def test_mnist_reads_plain_and_gzipped_idx(load_dataset, write_dataset):
    corpus = load_dataset("mnist", write_dataset("mnist"))
    assert Counter(corpus.splits) == {"train": 40, "test": 10}
    marks = corpus.sources["image"].items[:, 1, 2]
    assert [(str(mark - 100),) for mark in marks] == corpus.labels


def test_meld_filters_training_speakers_and_keeps_the_other_splits_whole(
    load_dataset, write_dataset
):
    corpus = load_dataset("meld", write_dataset("meld"))
    assert Counter(filter_by_split(corpus, corpus.clients, "train")) == {
        "Ada, season 1": 12,
        "Bo, season 1": 11,
    }
    assert filter_by_split(corpus, corpus.subjects, "dev") == ["Ada", "Cy"]
    assert filter_by_split(corpus, corpus.subjects, "test") == ["Ada", "Di", "All"]
    clip, text = (corpus.sources[name].items[-1] for name in ("audio", "text"))
    assert clip.parts[-2:] == ("output_repeated_splits_test", "dia0_utt2.mp4")
    assert (text, corpus.metric) == ("Line 2 of test, said aloud", "uar")


def test_crema_d_labels_by_vote_and_drops_ties(load_dataset, write_dataset):
    corpus = load_dataset("crema_d", write_dataset("crema_d"), fold=5)
    labels = dict(zip(corpus.locations, corpus.labels, strict=True))
    assert labels["1001_IEO_HAP_LO"] == ("neutral",)
    assert filter_by_split(corpus, corpus.locations, "test") == [
        "1076_IEO_HAP_LO",
        "1076_IEO_ANG_HI",
    ]
    assert len(labels) == 14
    assert set(corpus.attributes) == {"sex", "race", "ethnicity"}


def test_ucf101_keeps_classes_with_sound_and_follows_the_split_lists(load_dataset, write_dataset):
    root = write_dataset("ucf101")
    for fold in (1, 2, 3):
        corpus = load_dataset("ucf101", root, fold=fold)
        assert corpus.classes == ("Archery", "Typing")
        assert Counter(filter_by_split(corpus, corpus.blocks, "test")) == {
            f"Archery/v_Archery_g0{fold}": 2,
            f"Typing/v_Typing_g0{fold}": 2,
        }


@pytest.mark.parametrize(("name", "count"), [("mit10", 10), ("mit51", 51)])
def test_moments_keeps_the_most_frequent_training_classes(load_dataset, write_dataset, name, count):
    corpus = load_dataset(name, write_dataset(name))
    assert corpus.classes == tuple(f"action{action:02}" for action in range(1, count + 1))
    assert Counter(corpus.splits) == {"train": 2 * count, "test": count}
    assert (corpus.sources["video"].frame_stride, corpus.sources["video"].max_length) == (10, 8)
    assert corpus.sources["audio"].window_ms == (40, 20)


def test_moments_rejects_too_few_classes(load_dataset, write_dataset):
    with pytest.raises(InputError, match="holds 11 classes, not 51"):
        load_dataset("mit51", write_dataset("mit10"))


def test_hateful_memes(load_dataset, write_dataset):
    corpus = load_dataset("hateful_memes", write_dataset("hateful_memes"))
    assert Counter(corpus.splits) == {"train": 12, "dev": 2, "test": 4}
    assert corpus.sources["text"].items[-1] == "test_seen\u2028café 3"
    assert corpus.sources["image"].items[-1].name == "test_seen3.png"
    assert (corpus.labels[-1], corpus.classes[1], corpus.metric) == (("hateful",), "hateful", "auc")


def test_crisis_mmd_pairs_each_image_with_its_own_tweet(load_dataset, write_dataset):
    corpus = load_dataset("crisis_mmd", write_dataset("crisis_mmd"))
    texts = filter_by_split(corpus, corpus.sources["text"].items, "test")
    assert texts == ['"test tweet 0', '"test tweet 0', '"test tweet 1', '"test tweet 1']
    assert corpus.sources["image"].items[-1].name == "test3.jpg"
    assert corpus.labels[:2] == [("vehicle_damage",), ("not_humanitarian",)]
    assert corpus.blocks[0] == corpus.blocks[1] != corpus.blocks[2]


def test_smartwatch_ships_small_public_and_without_pickle(load_dataset):
    corpus = load_dataset("smartwatch")
    assert corpus.public
    assert corpus.sources["acc"].items.shape == (3605, 128, 3)
    assert (len(corpus.classes), len(set(corpus.clients)), len(set(corpus.blocks))) == (7, 10, 140)
    assert set(filter_by_split(corpus, corpus.subjects, "test")) == {"9", "10"}
    assert set(corpus.attributes["arm"]) == {"left", "right"}
    gravity = np.median(np.linalg.norm(corpus.sources["acc"].items, axis=-1))
    assert gravity == pytest.approx(1, abs=0.1)
    assert smartwatch.SAMPLE.stat().st_size < 4_000_000
    assert "David M. Burns" in smartwatch.SAMPLE.with_name("LICENSE").read_text()


def test_adult_reads_missing_cells_and_the_test_files_punctuation(load_dataset, tmp_path):
    row = "{}, {}, 1, HS-grad, 9, Divorced, Sales, Wife, White, Female, 0, 0, 40, Peru, {}\n"
    (tmp_path / "adult.data").write_text(row.format(30, "?", "<=50K") + "\n")
    (tmp_path / "adult.test").write_text("|1x3 title\n" + row.format(41, "Private", ">50K."))
    corpus = load_dataset("adult", tmp_path)
    assert (corpus.labels, corpus.splits) == ([("<=50K",), (">50K",)], ["train", "test"])
    age, workclass, *_ = corpus.sources["tabular"].columns
    assert (age.values.tolist(), workclass.categories) == ([30, 41], ("Private",))
    assert np.isnan(workclass.values).tolist() == [True, False]
