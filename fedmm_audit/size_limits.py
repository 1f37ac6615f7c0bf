"""Limits on the decoded size of compressed files, checked before that memory is allocated."""

import zipfile
from pathlib import Path
from typing import Any

MAX_COMPRESSION_RATIO = 100
_ALWAYS_ALLOWED_BYTES = 2**30
_BYTES_PER_ROW = 256
_BYTES_PER_CELL = 16
_BATCH_BYTES = 2**28
_MAX_BATCH_ROWS = 2**16


def get_size_limit(path: Path, always_allowed_bytes: int | None = None) -> int:
    scaled_size = MAX_COMPRESSION_RATIO * path.stat().st_size
    return max(always_allowed_bytes or _ALWAYS_ALLOWED_BYTES, scaled_size)


def check_decoded_size(byte_count: int, limit: int) -> None:
    if byte_count > limit:
        raise ValueError(
            f"it would decode to over {limit // 2**20:,} MiB, more than {MAX_COMPRESSION_RATIO} "
            "times its size; save it uncompressed, or as CSV if it is a table"
        )


def check_zip_size(path: Path, always_allowed_bytes: int | None = None) -> None:
    """For weights and workbooks. `zipfile` never reads past a member's declared size."""
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
    check_decoded_size(byte_count, get_size_limit(path, always_allowed_bytes))


def check_parquet_size(path: Path) -> None:
    import pyarrow.parquet as pq

    limit = get_size_limit(path)
    metadata = pq.read_metadata(path)
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    byte_count = _BYTES_PER_ROW * sum(group.num_rows for group in row_groups)
    text_chunks = {}
    for index, column in enumerate(metadata.schema):
        chunks = [group.column(index) for group in row_groups]
        cell_bytes = max(_BYTES_PER_CELL, column.length)
        byte_count += sum(c.total_uncompressed_size + cell_bytes * c.num_values for c in chunks)
        if column.physical_type == "BYTE_ARRAY" and chunks:
            text_chunks[column.path] = chunks
    check_decoded_size(byte_count, limit)

    # Dictionary and prefix encodings store a repeated string once, which the metadata hides.
    for name, chunks in text_chunks.items():
        if any("DELTA" in encoding for chunk in chunks for encoding in chunk.encodings):
            file = pq.ParquetFile(path)
            max_cell_bytes = max(1, *(chunk.total_uncompressed_size for chunk in chunks))
            batch_size = min(_MAX_BATCH_ROWS, 1 + _BATCH_BYTES // max_cell_bytes)
        else:
            file = pq.ParquetFile(path, read_dictionary=[name])
            batch_size = _MAX_BATCH_ROWS
        with file:
            for batch in file.iter_batches(batch_size, columns=[name]):
                byte_count += sum(map(_count_string_bytes, batch.columns))
                check_decoded_size(byte_count, limit)


def _count_string_bytes(array: Any) -> int:
    """The size of an Arrow array once its dictionaries are expanded."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_count_string_bytes, array.flatten()))
    return _count_string_bytes(array.values) if pa.types.is_nested(array.type) else array.nbytes
