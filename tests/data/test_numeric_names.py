import pandas as pd
import pytest

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data import manifest
from fedmm_audit.data.numeric_names import find_spelling_conflicts
from fedmm_audit.data.prepare import discard_message
from fedmm_audit.errors import InputError

ROLES = ["subject", "client", "label"]


def make_frame(role, values):
    return pd.DataFrame({"label": "a", "text": "word", role: pd.Series(values, dtype=object)})


@pytest.mark.parametrize(
    "names",
    [
        *("3 3.0", "3.0 3.00", "3 3.", "3 3,0", "3 +3", "0 -0.0", "2.5 2.50", "007 007.0"),
        *("1000 1E+03", "1000 1,000", "3 \uff13"),
    ],
)
def test_spellings_of_one_number_conflict(names):
    assert find_spelling_conflicts(zip(names.split(), "ab", strict=True)) == [["a", "b"]]


@pytest.mark.parametrize(
    "names",
    [
        *("007 7", "07 007", "0 00", "3 3", "3 -3", "3 30", "1 1,000", "p3 p3.0", "nan NaN"),
        *("10 1_0", "0e123456 0e654321", "9007199254740992 9007199254740993"),
    ],
)
def test_other_names_do_not_conflict(names):
    assert find_spelling_conflicts(zip(names.split(), "ab", strict=True)) == []


@pytest.mark.parametrize("role", ROLES)
def test_a_conflict_is_rejected_by_row_in_every_format(prepare_manifest, role):
    frame = make_frame(role, ["3", "4", "3", "3.0"])
    with pytest.raises(InputError, match=f"{role}: row 2 and row 5$"):
        prepare_manifest(frame.to_csv(index=False))
    with pytest.raises(InputError, match=f"{role}: row 0 and row 3$"):
        prepare_manifest(frame.to_parquet(), "manifest.parquet")
    with pytest.raises(InputError, match=f"{role}: row 0 and row 1$"):
        manifest.load_corpus(DataSettings(), discard_message, make_frame(role, [3, "3.0"]))


def test_a_conflict_among_several_labels_is_rejected(prepare_manifest):
    with pytest.raises(InputError, match=r"label: row 2 and row 3$"):
        prepare_manifest("label,text\n1|2,a\n2.0,b\n", label_separator="|")


def test_an_integer_and_an_equal_float_are_one_subject():
    corpus = manifest.load_corpus(
        DataSettings(), discard_message, make_frame("subject", [3, 3.0, "007", 7])
    )
    assert corpus.subjects == ["3", "3", "007", "7"]
