"""The table of what attacks recovered of each column of tabular data."""

from collections.abc import Iterator

from fedmm_audit.reporting.formatting import capitalize_first, format_number, format_round_band
from fedmm_audit.reporting.slices import get_round_band
from fedmm_audit.reporting.summary import RunSummary, get_round_band_sort_key, group_by
from fedmm_audit.reporting.tables.table import (
    Cell,
    Table,
    build_estimate_cell,
    build_name_cell,
    build_table,
)


def build_column_tables(summary: RunSummary) -> Iterator[Table]:
    """For each round and band, the strongest attack on each variant."""
    strongest = {
        (config.name, leak.round_band, leak.modality, leak.strongest.attack): config
        for config in summary.configurations
        for leak in config.slices
        if leak.metric == "cell_accuracy" and leak.rows
    }
    cells = [
        (row, config)
        for row in summary.run.columns.itertuples(index=False)
        if (
            config := strongest.get(
                (row.configuration, get_round_band(row), row.modality, row.attack)
            )
        )
    ]
    groups = group_by(cells, lambda pair: get_round_band(pair[0]))
    for round_band in sorted(groups, key=get_round_band_sort_key):
        rows = [
            {"Column": Cell(name)}
            | {
                build_name_cell(config).text: build_estimate_cell(
                    row, f"baseline {format_number(row.baseline, row.metric)}"
                )
                for row, config in pairs
            }
            for name, pairs in group_by(groups[round_band], lambda pair: pair[0].column).items()
        ]
        yield build_table(capitalize_first(format_round_band(*round_band)), rows)
