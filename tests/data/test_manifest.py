import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data import manifest
from fedmm_audit.data.numeric_names import find_spelling_conflicts
from fedmm_audit.data.prepare import discard_message, prepare
from fedmm_audit.errors import InputError

CLEAN = """\
label,client,split,image,text
cat,007,train,0.png,NA
dog,7,train,1.png,null
cat,7,train,,naïve cat
dog,007,train,2.png,
cat,,test,3.png,a cat
dog,,dev,4.png,a dog
dog,9,aux,5.png,na null
"""
HEADER, BODY = CLEAN.split("\n", 1)


def test_what_a_clean_manifest_gives(prepare_manifest, messages):
    dataset = prepare_manifest(CLEAN)
    assert [rows.tolist() for rows in dataset.clients] == [[0, 3], [1, 2]]
    assert (dataset.test.tolist(), dataset.dev.tolist(), dataset.aux.tolist()) == ([4], [5], [6])
    records, text = dataset.open(), dataset.schema.modalities[1]
    assert records.labels.tolist() == [0, 1, 0, 1, 0, 1, 1]
    assert records.lengths["image"].tolist() == [1, 1, 0, 1, 1, 1, 1]
    assert records.lengths["text"].tolist() == [1, 1, 2, 0, 2, 2, 2]
    assert [text.vocabulary[token] for token in records.values["text"][:2, 0]] == ["na", "null"]
    assert not dataset.public
    assert messages[:5] == [
        "Column 'label': label, 2 classes ('cat', 'dog').",
        "Column 'client': client, 3 distinct.",
        "Column 'split': split.",
        "Column 'image': modality image, image files in 6 of 7 rows.",
        "Column 'text': modality text, text in 6 of 7 rows.",
    ]


SPELLINGS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": f"\ufeff{CLEAN}",
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header case": f"{HEADER.upper()}\n{BODY}",
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": f'My "pets", by label; 2024\n\n{CLEAN}',
    "title and semicolons": "Label;;;;\n" + CLEAN.replace(",", ";"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "repeated header": f"{CLEAN}{HEADER}\n",
    "total": f"{CLEAN}Total,3,,,\n",
    "split names": CLEAN.replace("dev", "Validation").replace("test", "TEST"),
    "backslashes": CLEAN.replace("0.png", ".\\0.png"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_give_the_same_dataset(prepare_manifest, text):
    assert prepare_manifest(text).digest == prepare_manifest(CLEAN).digest


def test_other_formats_give_the_same_dataset(prepare_manifest, tmp_path, cache, monkeypatch):
    expected = prepare_manifest(CLEAN).digest
    frame = pd.read_csv(io.StringIO(CLEAN), dtype=str, keep_default_na=False, na_values="")
    assert prepare_manifest(CLEAN.replace(",", "\t"), "m.tsv").digest == expected
    assert prepare_manifest(frame.to_parquet(), "m.parquet").digest == expected
    monkeypatch.chdir(tmp_path)
    assert prepare(DataSettings(), cache, table=frame).digest == expected
    assert prepare(DataSettings(), cache, table=frame.set_index("client")).digest == expected


def test_a_frame_may_hold_numbers_and_arrays(cache):
    signals = [np.arange(4.0), None, np.ones(2), np.arange(3.0)]
    frame = pd.DataFrame({"label": [10, 9, None, 9], "signal": signals, "text": [1.5, 2, 3, 4]})
    dataset = prepare(DataSettings(partition={"clients": 1}), cache, table=frame)
    assert dataset.schema.classes == ("9", "10")
    assert dataset.open().lengths["signal"].tolist() == [4, 0, 3]


def test_a_matrix_in_a_cell_survives_parquet_and_a_ragged_one_is_rejected(prepare_manifest):
    frame = pd.DataFrame({"label": ["a", "b"], "signal": [[[1, 2], [3, 5], [0, 0]], [[1, 2]] * 2]})
    assert prepare_manifest(frame.to_parquet(), "m.parquet").schema.modalities[0].shape == (3, 2)
    frame["signal"] = [[[1, 2]], [[1, 2], [3]]]
    with pytest.raises(InputError, match=r"row 1, signal: .* not numbers as \(steps, channels\)"):
        prepare_manifest(frame.to_parquet(), "m.parquet")


def test_several_labels(prepare_manifest):
    split = prepare_manifest("label,text\nb | a,x\nb,y\nc|,z\n", label_separator="|")
    assert split.schema.multi_label
    assert split.open().labels.tolist() == [[1, 1, 0], [0, 1, 0], [0, 0, 1]]
    frame = pd.DataFrame({"label": [["b", "a"], ["b"], ["c"]], "text": ["x", "y", "z"]})
    assert prepare_manifest(frame.to_parquet(), "m.parquet").digest == split.digest


def test_mapped_and_ignored_columns(prepare_manifest, messages):
    text = "Kind,label,user,caption,image_id,Attr Age\na,x,u,one,1,old\nb,x,v,two,2,\n"
    columns = {"label": "kind", "client": "user", "subject": "user", "text_short": "Caption"}
    dataset = prepare_manifest(text, columns=columns, ignore=["IMAGE_ID"])
    assert dataset.schema.classes == ("a", "b")
    assert [modality.name for modality in dataset.schema.modalities] == ["text_short"]
    assert dataset.subjects.tolist() == [0, 1]
    assert dataset.attributes["age"].tolist() == ["old", ""]
    assert "Column 'label': ignored." in messages
    assert "Column 'user': client, 2 distinct; subject, 2 distinct." in messages


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "it is empty"),
        ("label,text\n", {}, "no rows"),
        ("kind;text\na;b\n", {}, "no label column.*'kind', 'text'"),
        ("label,client\na,b\n", {}, "no image, text"),
        ("label,text,site\na,b,c\n", {}, "'site' may be the real client"),
        (",label,text\n0,a,b\n", {}, "'column 1' may be the real client"),
        ("label,text,Text\na,b,c\n", {}, "2 columns named 'text'"),
        ("label,text\na,b,c\na,b\nd\n", {}, "row 2 has 3\n  row 4 has 1"),
        ('label,text\na,b\na,"open\nb,c\n', {}, "row 3 has a stray quotation mark"),
        ("label,text,split\na,b,trian\n", {}, "row 2: the split is none of train"),
        ("label,text,client\na,b,c\na,b,\n", {}, "row 3: a training record needs a client"),
        ("label,text,subject\na,b,\n", {}, "row 2: the subject is empty"),
        (CLEAN.encode("cp1252"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN, {"name": "m.parquet"}, "Cannot read the manifest"),
        (CLEAN, {"columns": {"clinet": "text"}}, "Did you mean 'client'"),
        (CLEAN, {"columns": {"subject": "clinet"}}, "no column 'clinet'"),
        (CLEAN, {"ignore": ["txt"]}, "Did you mean 'text'"),
    ],
)
def test_errors_name_the_cause(prepare_manifest, text, options, message):
    with pytest.raises(InputError, match=message):
        prepare_manifest(text, **options)


def test_a_missing_manifest_is_rejected(tmp_path, cache):
    with pytest.raises(InputError, match=r"gone\.csv: No such file"):
        prepare(DataSettings(name=str(tmp_path / "gone.csv")), cache)


CELLS = st.text(st.sampled_from("aZ07é猫 ,;\t|\"'\n#"), min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(rows=st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1), delimiter=st.sampled_from(",;\t"))
def test_any_cells_survive_a_round_trip(tmp_path_factory, rows, delimiter):
    assume(not find_spelling_conflicts((name, "") for row in rows for name in row[:2]))
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("label", "client", "text"), *rows])
    corpus = manifest.load_corpus(DataSettings(name=str(path)), discard_message)
    labels = [label for (label,) in corpus.labels]
    assert list(zip(labels, corpus.clients, corpus.sources["text"].items, strict=True)) == rows
