"""Small files that decode to gigabytes."""

import io
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedmm_audit import size_limits
from fedmm_audit.errors import InputError
from fedmm_audit.weight_files import read_weights

MESSAGE = "would decode to over"


def write_parquet(column, **options):
    file = io.BytesIO()
    table = pa.table({"label": np.zeros(len(column), np.int8), "text": column})
    pq.write_table(table, file, compression="zstd", store_schema=False, **options)
    return file.getvalue()


def repeat_string(length, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["a" * length])


@pytest.mark.parametrize(
    "make_column",
    [
        lambda: pa.array(np.zeros(5_000_000, np.int8)),
        lambda: repeat_string(500_000, 20_000),
        lambda: pa.ListArray.from_arrays([0, 20_000], repeat_string(500_000, 20_000)),
    ],
    ids=["rows", "dictionary", "dictionary in a list"],
)
def test_a_parquet_file_is_refused_before_it_is_decoded(prepare_manifest, make_column):
    content = write_parquet(make_column())
    assert len(content) < 100_000
    with pytest.raises(InputError, match=MESSAGE):
        prepare_manifest(content, "m.parquet")
    assert pa.default_memory_pool().max_memory() < 2**30


def test_prefix_encoded_strings_count_in_full(tmp_path, monkeypatch):
    options = {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}
    (path := tmp_path / "m.parquet").write_bytes(write_parquet(["a" * 10_000] * 1000, **options))
    size_limits.check_parquet_size(path)
    monkeypatch.setattr(size_limits, "get_size_limit", lambda _: 9_000_000)
    with pytest.raises(ValueError, match=MESSAGE):
        size_limits.check_parquet_size(path)


def replace_sheet(rows):
    """A workbook whose sheet holds the XML `rows`, which openpyxl would take long to write."""
    openpyxl.Workbook().save(empty := io.BytesIO())
    file = io.BytesIO()
    with zipfile.ZipFile(empty) as source, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"<sheetData>", b"<sheetData>" + rows))
    return file.getvalue()


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda: b" " * 2**24,
        lambda: b'<row><c r="XFD1"><v>1</v></c></row>' * 100_000,
        lambda: b'<row><c><v>1</v></c></row><row r="2000000000"><c><v>1</v></c></row>',
    ],
    ids=["compressed", "omitted cells", "omitted rows"],
)
def test_a_workbook_is_refused(prepare_manifest, make_rows):
    with pytest.raises(InputError, match=MESSAGE):
        prepare_manifest(replace_sheet(make_rows()), "m.xlsx")


def test_compressed_weights_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(size_limits, "_ALWAYS_ALLOWED_BYTES", 10**5)
    np.savez_compressed(tmp_path / "weights.npz", np.zeros(10**6))
    with pytest.raises(InputError, match=MESSAGE):
        read_weights(tmp_path / "weights.npz", {})
