from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.robustness import NoiseSettings
from fedmm_audit.config.speech import SpeechSettings
from fedmm_audit.data import loaders
from fedmm_audit.data.noise import apply_noise
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.transcripts import (
    ENGLISH,
    decode_transcripts,
    is_transcribed,
    normalize_transcript,
)
from fedmm_audit.errors import InputError


@pytest.fixture
def prepared(clips, tiny_model, speech_cache):
    """Prepares the manifest after `change` has had its way with the table."""

    def run(change=lambda table: None, speech=True, said=None, **settings):
        table = pd.read_csv(clips)
        table["audio"] = [str(clips.with_name(name)) for name in table["audio"]]
        change(table)
        model = SpeechSettings(name=tiny_model) if speech else None
        say = (said if said is not None else []).append
        return prepare(DataSettings(**settings), speech_cache, say, table, speech=model)

    return run


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("IT'S  Here", "it's here"),
        ('"Müller’s well-known café,"', "muller's well known cafe"),
        (" ... ", ""),
    ],
)
def test_transcripts_are_fitted_to_the_alphabet(given, expected):
    assert normalize_transcript(given, ENGLISH) == expected


def test_the_alphabet_is_the_models_and_not_the_datas(prepared):
    data = prepared(lambda table: table.update({"transcript": ["A"] * len(table)}))
    assert data.schema.classes == ("<blank>", "a", " ", "b", "c")
    assert data.schema.is_speech


def test_clients_keep_unlabelled_clips_and_no_other_split_does(prepared):
    def blank(table):
        table.loc[table["transcript"] == "C", "transcript"] = ""

    data = prepared(blank)
    labels, held = data.open().labels, np.concatenate(data.clients)
    assert decode_transcripts(labels[held[:4]], data.schema.classes) == ["ab", "ba", "", "cb a"]
    assert is_transcribed(labels[np.concatenate([data.dev, data.test, data.aux])]).all()
    assert (len(held), len(data.test)) == (100, 15)


def test_the_emulator_takes_labels_away_and_leaves_the_clips(prepared):
    data = prepared()
    noisy = apply_noise(data, NoiseSettings(missing_label=0.7), seed=0)
    assert all(map(np.array_equal, noisy.clients, data.clients, strict=False))
    kept = is_transcribed(noisy.open().labels)
    assert 1 - kept[np.concatenate(data.clients)].mean() == noisy.realised["missing_label_rate"]
    assert not noisy.open().labels[~kept].any()
    assert kept[data.test].all()
    with pytest.raises(InputError, match="no record to train on"):
        apply_noise(data, NoiseSettings(missing_label=1), seed=0)


def test_a_long_clip_is_left_out_rather_than_cut(prepared):
    data = prepared(said=(said := []), max_length={"audio": 21})
    assert "Clips left out for lasting over 0.21 s (data.max_length.audio): 42." in said
    assert set(decode_transcripts(data.open().labels, data.schema.classes)) == {"ab", "ba", "c"}


@pytest.mark.parametrize(
    ("change", "speech", "reason"),
    [
        (lambda t: t.replace("C", "C 3", inplace=True), True, "row 2: .* has no '3'"),
        (lambda t: t.pop("transcript"), True, "no transcript column"),
        (lambda t: t.insert(0, "text", "hello"), True, "one audio modality"),
        (lambda t: None, False, "no label column.*set model.speech"),
    ],
)
def test_unusable_manifests_name_the_cause(prepared, change, speech, reason):
    with pytest.raises(InputError, match=reason):
        prepared(change, speech)


def test_a_dataset_without_transcripts_is_refused(cache):
    with pytest.raises(InputError, match="needs transcripts, and smartwatch has none"):
        prepare(DataSettings(name="smartwatch"), cache, speech=SpeechSettings())


@pytest.mark.parametrize("inside", ["", "LibriSpeech/train-clean-5"])
def test_librispeech_is_read_from_real_files(real_data, cache, inside):
    root = real_data("librispeech_mini") / inside
    corpus = loaders.load_corpus(DataSettings(name="librispeech", root=root), cache)
    assert (len(corpus.transcripts), len(set(corpus.clients)), corpus.splits) == (238, 27, None)
    said = dict(zip(corpus.locations, corpus.transcripts, strict=True))
    assert said["3526-176653-0018.flac"].startswith("HAVE YOU GOT A FATHER")


def test_librispeech_keeps_its_published_splits(tmp_path, cache):
    for reader, subset in enumerate(["dev-clean", "test-other", "train-clean-100"]):
        (chapter := tmp_path / "LibriSpeech" / subset / str(reader) / "9").mkdir(parents=True)
        (chapter / f"{reader}-9.trans.txt").write_text(f"{reader}-9-0000 HELLO THERE\n")
        (chapter / f"{reader}-9-0000.flac").touch()
    corpus = loaders.load_corpus(DataSettings(name="librispeech", root=tmp_path), cache)
    assert (corpus.splits, corpus.clients) == (["dev", "test", "train"], ["0", "1", "2"])


def test_ljspeech_gives_its_normalized_transcripts(tmp_path, cache):
    (wavs := tmp_path / "LJSpeech-1.1" / "wavs").mkdir(parents=True)
    for name in ("LJ1", "LJ2"):
        (wavs / f"{name}.wav").touch()
    table, settings = wavs.with_name("metadata.csv"), DataSettings(name="ljspeech", root=tmp_path)
    table.write_text('LJ1|"in 1813,|"in eighteen thirteen,\nLJ2|so|so\n')
    corpus = loaders.load_corpus(settings, cache)
    assert corpus.transcripts == ['"in eighteen thirteen,', "so"]
    assert [Path(clip).name for clip in corpus.sources["audio"].items] == ["LJ1.wav", "LJ2.wav"]
    with pytest.raises(InputError, match=r"needs model\.speech"):
        prepare(settings, cache)
    table.write_text("LJ1|only one\n")
    with pytest.raises(InputError, match="row 1 is not ID"):
        loaders.load_corpus(settings, cache)
