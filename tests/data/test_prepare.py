import numpy as np
import pytest
from PIL import Image

from fedmm_audit.errors import InputError

PAIRS = "label,image,text\na,0.png,one\nb,1.png,two\na,2.png,\n,3.png,four\nb,,\n"


def test_three_modalities_are_padded(prepare_manifest, tmp_path):
    for steps in (5, 9):
        np.save(tmp_path / f"{steps}.npy", np.arange(steps * 2).reshape(steps, 2))
    (tmp_path / "long.txt").write_text("word " * 50_000)
    (tmp_path / "blank.txt").write_text(" \n")
    text = "label,image,text_file,signal_acc\na,0.png,long.txt,5.npy\nb,1.png,blank.txt,9.npy\n"
    dataset = prepare_manifest(text, image_size=8)
    assert [m.shape for m in dataset.schema.modalities] == [(3, 8, 8), (32,), (9, 2)]
    records = dataset.open()
    assert records.lengths["text_file"].tolist() == [32, 0]
    assert records.lengths["signal_acc"].tolist() == [5, 9]
    assert not records.values["signal_acc"][0, 5:].any()
    declared = prepare_manifest(text, max_length={"signal_acc": 20})
    assert declared.schema.modalities[2].shape == (20, 2)


def test_one_channel_only_if_every_image_is_grey(prepare_manifest, tmp_path):
    Image.new("L", (9, 9), 51).save(tmp_path / "grey.png")
    grey = "label,image\na,grey.png\nb,grey.png\n"
    assert prepare_manifest(grey).schema.modalities[0].shape == (1, 32, 32)
    mixed = prepare_manifest(f"{grey}a,0.png\n").open().values["image"]
    assert mixed[0] == pytest.approx(np.full((3, 32, 32), 0.2))


def test_the_vocabulary_comes_from_aux_rows_alone(prepare_manifest):
    text = "label,split,text\na,train,{0} cat\na,dev,{0}\nb,test,{0}\nb,aux,dog cat cat\n"
    first, second = (prepare_manifest(text.format(word)) for word in ("secret", "other words"))
    assert first.schema == second.schema
    assert first.schema.modalities[0].vocabulary[:4] == ("", "cat", "dog", "#0")


@pytest.mark.parametrize("modalities", [["text"], [1], ["1"]])
def test_records_without_a_label_or_a_chosen_modality_are_dropped(
    prepare_manifest, messages, modalities
):
    dataset = prepare_manifest(PAIRS, modalities=modalities)
    assert list(dataset.open().values) == ["text"]
    assert len(dataset.open()) == 2
    assert "Records left out for having no label: 1." in messages
    assert "Records left out for having no text: 2." in messages


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PAIRS, {"modalities": ["txt"]}, "Did you mean 'text'"),
        (PAIRS, {"modalities": [2]}, "no modality '2'"),
        (PAIRS, {"modalities": []}, "is empty"),
        (PAIRS, {"max_length": {"audio": 5}}, "max_length: the data have no modality 'audio'"),
        ("label,text\n,one\na,\n", {}, "nothing to train on"),
        ("label,text,image\na,one,\nb,two,\n", {}, "No labelled record has image"),
    ],
)
def test_unusable_choices_are_rejected(prepare_manifest, text, options, message):
    with pytest.raises(InputError, match=message):
        prepare_manifest(text, **options)


def test_all_invalid_files_are_listed_together(prepare_manifest, tmp_path, cache):
    (tmp_path / "bad.png").write_text("junk")
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    for name, values in {"one": [[1]], "two": [[1, 2]], "nan": [[1, np.nan]]}.items():
        np.save(tmp_path / name, values * 2)
    text = """label,image,signal,text_file
a,0.png,two.npy,

a,gone.png,nan.npy,
b,bad.png,two.npy,latin.txt
b,1.png,one.npy,gone.txt
"""
    with pytest.raises(InputError) as error_info:
        prepare_manifest(text)
    assert str(error_info.value).replace(f"{tmp_path}/", "").splitlines()[1:] == [
        "  row 4, image 'gone.png': No such file or directory",
        "  row 4, signal 'nan.npy': has a NaN, empty or infinite value at step 1",
        "  row 5, image 'bad.png': is not an image in a supported format",
        "  row 5, text_file 'latin.txt': the file is not UTF-8 text; save it as UTF-8",
        "  row 6, signal 'one.npy': has 1 channels, where most have 2",
        "  row 6, text_file 'gone.txt': No such file or directory",
    ]
    assert not list(cache.get_path("records", "").iterdir())


def test_the_digest_follows_content_not_names(prepare_manifest, tmp_path):
    original = prepare_manifest(PAIRS)
    (tmp_path / "0.png").rename(tmp_path / "moved.png")
    moved = PAIRS.replace("0.png", "moved.png")
    assert prepare_manifest(moved, "other.csv").directory == original.directory
    Image.open(tmp_path / "moved.png").copy().save(tmp_path / "moved.png", compress_level=0)
    assert prepare_manifest(moved).digest == original.digest
    (tmp_path / "9.png").replace(tmp_path / "moved.png")
    assert prepare_manifest(moved).digest != original.digest


def test_dataset_warnings_are_logged(prepare_manifest, messages):
    rows = ["a,train,ann,same", "a,test,ann,same", "A,test,Ann,other"]
    dataset = prepare_manifest("\n".join(["label,split,subject,text", *rows]))
    assert list(dataset.cautions) == messages[5:]
    assert messages[4:] == [
        "Records: 1 train, 0 dev, 2 test, 0 aux. Clients: 1.",
        "Some classes differ only in case. They count as separate classes.",
        "Some subjects differ only in case. They count as separate subjects.",
        "Classes in the test split that no client holds: 'A'.",
        "Test records that are copies of a training record: 1.",
        "Test subjects that also have training records: 1.",
    ]
    prepare_manifest("label,text\na,one\na,two\n")
    assert "Every record has the same class, so accuracy means nothing." in messages
