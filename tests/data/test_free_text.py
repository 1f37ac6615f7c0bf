"""Free text in a label column, an attribute column or a first row reaches no output."""

import io

import pandas as pd
import pytest

from fedmm_audit.adversaries.poisoned_data import resolve_backdoor
from fedmm_audit.cli import main
from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.robustness import PoisoningSettings
from fedmm_audit.data import manifest
from fedmm_audit.data.attributes import binarize_attributes
from fedmm_audit.data.free_text import is_free_text
from fedmm_audit.data.prepare import discard_message
from fedmm_audit.errors import InputError

LABELS = ("the SECRET of patient two", "SECRET", "a SECRET of patient one")


def format_manifest(labels, repeats=4):
    rows = (f"{label},c{n % 8},word{n % 5}\n" for n, label in enumerate(labels * repeats))
    return "label,client,text\n" + "".join(rows)


@pytest.mark.parametrize(
    "value", ["she was seen today", "Ann has HIV.", "x" * 41, "患者は昨日から高い熱がある"]
)
def test_sentences_are_free_text(value):
    assert is_free_text(value)


@pytest.mark.parametrize(
    "value", ["cat", "left bundle branch", "rescue_volunteering_or_donation_effort", "心房細動"]
)
def test_class_names_are_not_free_text(value):
    assert not is_free_text(value)


def test_identifiers_replace_every_name_and_keep_the_order(prepare_manifest, messages):
    dataset = prepare_manifest(format_manifest(LABELS))
    assert [name[:8] for name in dataset.schema.classes] == ["class_0_", "class_1_", "class_2_"]
    assert "SECRET" not in " ".join(messages)
    assert any("data.public_labels=true" in caution for caution in dataset.cautions)
    public = prepare_manifest(format_manifest(LABELS), public_labels=True)
    assert public.schema.classes == tuple(sorted(LABELS))
    assert dataset.open().labels.tolist() == public.open().labels.tolist()


def test_identifiers_are_equal_only_for_the_same_classes(prepare_manifest):
    first, reordered, other = (
        prepare_manifest(format_manifest(labels)).schema.classes
        for labels in (LABELS, LABELS[::-1], (*LABELS[:2], "cat"))
    )
    assert first == reordered != other


def test_several_labels_in_a_row_are_redacted(prepare_manifest, messages):
    dataset = prepare_manifest(format_manifest(("|".join(LABELS), "cat")), label_separator="|")
    assert len(dataset.schema.classes) == 4
    assert "SECRET" not in " ".join([*messages, *dataset.schema.classes])


def test_a_backdoor_target_is_an_index_an_identifier_or_a_short_name(prepare_manifest):
    dataset = prepare_manifest(format_manifest((*LABELS, "zebra")))
    for target in (3, "3", dataset.schema.classes[3], "zebra"):
        assert resolve_backdoor(dataset, PoisoningSettings(name="backdoor", target=target))[1] == 3
    for target in (LABELS[0], "zebar"):
        with pytest.raises(InputError, match=r"poisoning\.target") as error_info:
            resolve_backdoor(dataset, PoisoningSettings(name="backdoor", target=target))
        assert "SECRET" not in str(error_info.value)
    public = prepare_manifest(format_manifest(LABELS), public_labels=True)
    assert resolve_backdoor(public, PoisoningSettings(name="backdoor", target=LABELS[0]))[1] == 2


def test_attribute_values_are_redacted(prepare_manifest):
    splits = ("train", "test", "aux")
    rows = (f"a,word,{split},{note}\n" for split in splits for note in (*LABELS, ""))
    dataset = prepare_manifest("label,text,split,attr_note\n" + "".join(rows))
    assert dataset.attributes["note"][:4].tolist() == ["value_2", "value_0", "value_1", ""]
    assert sorted(binarize_attributes(dataset)) == [
        f"attr_note=value_{index}" for index in range(3)
    ]


def test_no_output_of_a_run_holds_a_label(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    labels = tuple(f"the SECRET of patient {number}" for number in range(120))
    (tmp_path / "data.csv").write_text(format_manifest(labels, repeats=2))
    (tmp_path / "scenario.yaml").write_text(
        "data: data.csv\ntrain: {rounds: 1, clients_per_round: 2}\nattacks: []\nseeds: [0]\n"
        "poisoning: {name: backdoor, target: 5}\n"
    )
    assert main(["scenario=scenario.yaml", "out=out", "cache=cache", "workers=1"]) == 0
    outputs = {file.name: file.read_bytes() for file in tmp_path.glob("out/**/*.*")}
    assert b"class_119_" in outputs["run.json"]
    assert [name for name, content in outputs.items() if b"SECRET" in content] == []
    assert "SECRET" not in "".join(capfd.readouterr())


HEADERLESS = {
    "a class named like a modality": ("audio,SECRET\nvideo,b\naudio,c\n", {}),
    "a sentence": ("text,this is my SECRET note\nimage,b\n", {}),
    "a file name": ("client,SECRET.png\nstaff,b.png\n", {}),
    "a class named label": ("label,SECRET\nlabel,b\n", {}),
    "a text that starts like a role": ("label,Text me the SECRET\nother,b\n", {}),
    "two cells named like roles": ("image,text,SECRET\nimage,audio,b\n", {}),
    "a mapped class": ("cat,SECRET\ncat,b\n", {"columns": {"label": "cat"}}),
    "mapped indices": ("0,1,SECRET\n1,1,b\n", {"columns": {"label": "0", "text": "1"}}),
    "an ignored value": ("a,train,SECRET\nb,train,c\n", {"ignore": ["train"]}),
}


@pytest.mark.parametrize(("text", "options"), HEADERLESS.values(), ids=HEADERLESS)
def test_a_first_record_is_not_printed_as_a_header(prepare_manifest, messages, text, options):
    with pytest.raises(InputError, match="first row looks like a record") as from_file:
        prepare_manifest(text, **options)
    with pytest.raises(InputError, match="first row looks like a record") as from_frame:
        manifest.load_corpus(
            DataSettings(**options), messages.append, pd.read_csv(io.StringIO(text))
        )
    assert "SECRET" not in " ".join([str(from_file.value), str(from_frame.value), *messages])


@pytest.mark.parametrize(
    ("frame", "columns"),
    [
        (pd.DataFrame([[0, "a"], [1, "b"]]), {"label": "0", "text": "1"}),
        (pd.DataFrame({"label": ["label", "b"], "text_note": ["a", "b"]}), {}),
        (
            pd.DataFrame({"label": [0, 1], "How do you feel?": ["a", "b"]}),
            {"text": "How do you feel?"},
        ),
    ],
)
def test_unusual_headers_are_accepted(frame, columns):
    (source,) = manifest.load_corpus(
        DataSettings(columns=columns), discard_message, frame
    ).sources.values()
    assert source.items == ["a", "b"]
