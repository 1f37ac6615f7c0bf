import io

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.prepare import prepare
from fedmm_audit.errors import InputError

ROW_COUNT = 60
AUX = slice(0, 20)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "label": rng.choice(["sick", "well"], ROW_COUNT),
            "split": ["aux"] * 20 + ["train"] * 30 + ["test"] * 10,
            "income": rng.uniform(500, 2_000_000, ROW_COUNT).round(2),
            "age": np.where(np.arange(ROW_COUNT) % 7, rng.integers(18, 90, ROW_COUNT), np.nan),
            "city": rng.choice(["Bern", "Oslo", "Rome", None], ROW_COUNT),
            "smoker": rng.random(ROW_COUNT) < 0.5,
            "visit": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(ROW_COUNT) * 5, "D"),
        }
    )


@pytest.fixture
def prepare_table(prepare_manifest):
    def write_and_prepare(frame, sep=",", **options):
        options.setdefault("tabular", "auto")
        return prepare_manifest(frame.to_csv(index=False, sep=sep), **options)

    return write_and_prepare


def get_values(dataset):
    return np.asarray(dataset.open().values["tabular"])


def get_kinds(dataset):
    return {column.name: column.kind for column in dataset.schema.modalities[-1].columns}


def test_the_encoding_matches_scikit_learn_and_pandas(frame, prepare_table):
    dataset = prepare_table(frame)
    numbers = frame[["income", "age"]].assign(visit=np.arange(ROW_COUNT) * 5.0)
    scaled = np.nan_to_num(StandardScaler().fit(numbers[AUX]).transform(numbers))
    other = np.zeros(ROW_COUNT)
    expected = [
        scaled[:, :2],
        frame["age"].isna(),
        *(pd.get_dummies(frame["city"], dummy_na=True), other),
        *(pd.get_dummies(frame["smoker"]), other),
        scaled[:, 2],
    ]
    np.testing.assert_allclose(get_values(dataset), np.column_stack(expected), atol=1e-5)
    (modality,) = dataset.schema.modalities
    assert (modality.name, modality.medium, modality.shape) == ("tabular", "tabular", (12,))


def test_private_cells_do_not_change_the_schema(frame, prepare_table, messages):
    expected = prepare_table(frame).schema
    frame.loc[30:, "income"] *= 3
    frame.loc[31, ["city", "income"]] = "Secretville", np.nan
    dataset = prepare_table(frame)
    assert dataset.schema == expected
    assert get_values(dataset)[31, [0, 3, 4, 5, 6, 7]].tolist() == [0, 0, 0, 0, 0, 1]
    assert "Secretville" not in " ".join(messages)


def format_income(template, marks=",."):
    table = str.maketrans(",.", marks)
    return lambda f: f.assign(income=[template.format(x).translate(table) for x in f["income"]])


SPELLINGS = {
    "thousands": format_income("{:,.2f}"),
    "decimal comma": format_income("{:.2f}", ".,"),
    "decimal comma and thousands": format_income("{:,.2f}", ".,"),
    "thin spaces": format_income("{:,.2f}", "\u202f,"),
    "apostrophes": format_income("{:,.2f}", "'."),
    "currency": format_income("${:,.2f}"),
    "exponents": format_income("{:+.10E}"),
    "question marks": lambda f: f.astype(object).fillna("?"),
    "NA": lambda f: f.astype(object).fillna("NA"),
    "dashes": lambda f: f.assign(age=f["age"].astype(object).fillna("-")),
    "yes and no": lambda f: f.assign(smoker=f["smoker"].map({True: "Yes", False: "no"})),
    "zeros and ones": lambda f: f.assign(smoker=f["smoker"].astype(int)),
    "day first": lambda f: f.assign(visit=f["visit"].dt.strftime("%d/%m/%Y")),
    "month first": lambda f: f.assign(visit=f["visit"].dt.strftime("%m/%d/%y %H:%M")),
    "month names": lambda f: f.assign(visit=f["visit"].dt.strftime("%b %d, %Y")),
    "wide characters": lambda f: f.assign(city=f["city"].replace("Oslo", "\uff2fslo\u00a0")),
    "constant column": lambda f: f.assign(ward="A", empty=None),
    "identifier": lambda f: f.assign(PatientID=np.arange(ROW_COUNT) * 13),
    "row counter": lambda f: f.assign(nr=np.arange(ROW_COUNT)[::-1]),
    "names": lambda f: f.assign(name=[f"person {row}" for row in range(ROW_COUNT)]),
    "headers": lambda f: f.rename(columns={"age": "image_age", "income": "income in EUR/year"}),
}


@pytest.mark.parametrize("respell", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_give_the_same_values(frame, prepare_table, respell):
    expected = get_values(prepare_table(frame))
    actual = get_values(prepare_table(respell(frame), ";"))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_typed_formats_give_the_same_dataset(frame, prepare_table, prepare_manifest, cache):
    expected = prepare_table(frame).digest
    assert prepare_manifest(frame.to_parquet(), "m.parquet", tabular="auto").digest == expected
    frame.to_excel(workbook := io.BytesIO(), index=False)
    assert prepare_manifest(workbook.getvalue(), "m.xlsx", tabular="auto").digest == expected
    settings = DataSettings(tabular="auto", partition={"clients": 1})
    assert prepare(settings, cache, table=frame).digest == expected


@pytest.mark.parametrize(
    ("cells", "separator", "options", "expected_mean"),
    [
        (["1.500", "2"], ",", {}, 1.75),
        (["1.500", "2"], ";", {"decimal_mark": "comma"}, 751),
        (["1,500", "2"], ",", {"decimal_mark": "point"}, 751),
        (["1,500", "2"], ";", {"decimal_mark": "comma"}, 1.75),
        (["1,500", "2"], ",", {"tabular": ["x", "income"]}, 751),
        (["−1,5 %", "2,5 %"], ";", {}, 0.5),
        (["1,500", "2"], ",", {}, None),
        (["1.500", "2"], ";", {}, None),
    ],
)
def test_an_ambiguous_mark_needs_evidence_or_a_setting(
    frame, prepare_table, cells, separator, options, expected_mean
):
    arguments = frame.assign(x=cells * 30), separator
    options = {"tabular": ["x"]} | options
    if expected_mean is None:
        with pytest.raises(InputError, match=r"column 'x' .* data\.decimal_mark"):
            prepare_table(*arguments, **options)
    else:
        modality = prepare_table(*arguments, **options).schema.modalities[0]
        assert modality.columns[-1].mean == expected_mean


def test_codes_are_categories(frame, prepare_table):
    codes = frame.assign(
        postcode=["01067", "80331", "10115"] * 20,
        children=["0", "1", "2+"] * 20,
        ward_id=[3, 5, 8] * 20,
        grade=[1, 2, 3] * 20,
        stage=[1, 2, 3] * 20,
    )
    kinds = get_kinds(prepare_table(codes, categorical=["Grade"]))
    assert list(kinds.values())[-5:] == ["category"] * 4 + ["number"]


def test_an_omitted_column_gets_a_caution(frame, prepare_table):
    dataset = prepare_table(frame.assign(id=range(ROW_COUNT), ward="A"))
    assert dataset.cautions == (
        "The column 'id' is left out of data.tabular: it holds identifiers.",
        "The column 'ward' is left out of data.tabular: it is constant.",
    )


def test_respelled_categories_and_classes_get_a_caution(frame, prepare_table):
    frame.loc[30, ["label", "city"]] = "well.", "OSLO"
    assert prepare_table(frame).cautions == (
        "Some classes differ only in a final full stop. They count as separate classes.",
        "Some categories of 'city' differ only in case.",
    )


def test_a_workbooks_text_cells_follow_its_decimal_mark_and_its_numbers_do_not(
    frame, prepare_manifest
):
    frame = frame.assign(a=["1,5", "2"] * 30, b=["1.500", "2"] * 30, c=[1.125, 2] * 30)
    frame.to_excel(workbook := io.BytesIO(), index=False)
    dataset = prepare_manifest(workbook.getvalue(), "m.xlsx", tabular=["a", "b", "c"])
    assert [column.mean for column in dataset.schema.modalities[0].columns] == [1.75, 751, 1.5625]


def test_a_column_that_is_constant_in_aux_rows_keeps_its_unit(frame, prepare_table):
    dataset = prepare_table(frame.assign(dose=[0.1] * 59 + [2.1]), tabular=["dose"])
    np.testing.assert_allclose(get_values(dataset)[-2:, 0], [0, 2], atol=1e-6)


def test_a_table_beside_images_and_text(frame, prepare_table):
    frame = frame.assign(image="0.png", text="a word").astype({"smoker": object})
    frame.loc[25, ["income", "age", "city", "smoker", "visit"]] = None
    dataset = prepare_table(frame)
    assert [m.name for m in dataset.schema.modalities] == ["image", "text", "tabular"]
    assert np.flatnonzero(dataset.open().lengths["tabular"] == 0).tolist() == [25]
    alone = prepare_table(frame, modalities=["tabular"])
    np.testing.assert_array_equal(get_values(alone), np.delete(get_values(dataset), 25, 0))


def test_the_default_partition_needs_no_client_column(frame, prepare_table):
    dataset = prepare_table(frame.drop(columns="split"), tabular=["age", "city"], partition={})
    assert len(dataset.clients) == 20
    assert get_kinds(dataset) == {"age": "number", "city": "category"}


def test_a_table_gets_aux_rows_where_a_scenario_asks_for_none(frame, prepare_table):
    dataset = prepare_table(frame.drop(columns="split"), tabular="income", aux_fraction=0)
    assert len(dataset.aux) == 9
    assert "data.aux_fraction is 0.15 and not 0" in dataset.cautions[0]


def test_a_named_dataset_refuses_a_list_of_columns(cache):
    with pytest.raises(InputError, match="a manifest's columns, not adult's"):
        prepare(DataSettings(name="adult", tabular=["age"]), cache)


def test_a_trigger_writes_valid_cells(frame, prepare_table):
    dataset = prepare_table(frame)
    records = dataset.open().take(np.arange(2))
    records.apply_trigger(dataset.schema.modalities[0], np.array([0]))
    expected = get_values(dataset)[:2].copy()
    expected[0, :8] = [3, 3, 0, 0, 0, 0, 0, 1]
    np.testing.assert_array_equal(records.values["tabular"], expected)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"tabular": ()}, r"set data\.tabular=auto"),
        ({"text": "a"}, {"tabular": ()}, r"set data\.tabular=auto"),
        ({"a b c d e": 1}, {"tabular": ()}, r"set data\.tabular=auto"),
        ({}, {"tabular": ["agee"]}, "Did you mean 'age'"),
        ({}, {"tabular": ["age", "label"]}, "which is the label"),
        ({"x": 1}, {"tabular": ["x"]}, "no usable feature column. 'x': it is constant"),
        ({"x": [*range(59), "secret"]}, {}, r"(?s)'x' holds numbers, but 1 .* row 61$"),
        ({"x": [*range(59), "inf"]}, {}, r"(?s)'x' holds numbers.* row 61$"),
        ({"x": [2, 3] * 29 + [2, 1e30]}, {}, "'x' has a value over"),
        ({"x": [None] * 58 + [2, 3]}, {}, "'x' is empty in every aux row"),
        ({"x": ["01/02/2024", "03/04/2024"] * 30}, {}, "day or the month first"),
        ({"x": [f"secret {n}" for n in range(60)]}, {"tabular": ["x"]}, "identifiers or free text"),
        ({"split": ["train"] * 2 + ["test"] * 58}, {}, "scaled by the aux rows"),
    ],
)
def test_errors_name_the_cause_and_no_cell(frame, prepare_table, columns, options, message):
    with pytest.raises(InputError, match=message) as error_info:
        prepare_table(frame.assign(**columns), **options)
    assert "secret" not in str(error_info.value)


def test_arrays_are_no_feature(frame, prepare_manifest):
    content = frame.assign(x=[[1, 2]] * ROW_COUNT).to_parquet()
    with pytest.raises(InputError, match="'x' holds lists or arrays"):
        prepare_manifest(content, "m.parquet", tabular="auto")
