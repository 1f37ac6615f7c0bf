"""Migration of run directory format 1. Stored values and verdicts are unchanged."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedmm_audit.limitations import SEPARATOR, Cause
from fedmm_audit.reporting.run import Run

FORMAT_2_COLUMNS = {"worst_case", "near_copy", "p_value", "limitations", "limitation_details"}
_SLICE = ["attack", "round", "victims", "modality"]


def migrate_format_1(run: Run) -> Run:
    results, samples = (
        table.assign(worst_case=table["victims"].notna().map({True: False, False: np.nan}))
        for table in (run.results, run.samples)
    )
    variants = {variant["configuration"]: variant for variant in run.metadata["variants"]}
    results = results.assign(
        p_value=np.nan,
        limitations=_derive_limitations(results, samples, variants),
        limitation_details=np.nan,
    )
    for index, row in results[results["delta"].notna() & results["attack"].isna()].iterrows():
        # Subjects were not counted, and there are no more of them than records.
        data = run.metadata["data"][variants[row["configuration"]]["data"]]
        is_client = row["unit"] == "client"
        results.loc[index, "n"] = data["clients"] if is_client else data["records"]["train"]
    added: dict = {
        "subsets": run.settings["victims"]["subsets"],
        "screening": None,
        "unseeded_defenses": [],
    }
    return replace(
        run,
        metadata=run.metadata
        | {"metric_versions": {}, "variants": [variant | added for variant in variants.values()]},
        results=results,
        samples=samples.assign(near_copy=np.nan, limitations=np.nan),
        examples=[example | {"worst_case": False} for example in run.examples],
    )


def _derive_limitations(
    results: pd.DataFrame, samples: pd.DataFrame, variants: dict[str, dict]
) -> pd.Series:
    def list_keys(table: pd.DataFrame, columns: list[str]) -> set[tuple]:
        return set(table[["configuration", *columns]].itertuples(index=False, name=None))

    diverged = list_keys(samples[samples["finite"].eq(False)], _SLICE)
    leaks = list_keys(results[results["verdict"] == "leak"], [*_SLICE, "metric"])
    codes = {}
    for row in results[results["victims"].notna()].itertuples():
        variant, key = variants[row.configuration], tuple(getattr(row, name) for name in _SLICE)
        conditions = {
            Cause.NOT_RECORDED: row.defense_aware is False,
            Cause.ATTACK_DIVERGED: (row.configuration, *key) in diverged,
            Cause.TRAINING_DIVERGED: any(t["diverged_at"] for t in variant["trainings"]),
            Cause.CONTROL_NOT_BROKEN: (variant["control"], *key, row.metric) not in leaks,
        }
        causes = (
            [cause for cause, applies in conditions.items() if applies]
            if row.n
            else [Cause.NO_UPLOAD]
        )
        if row.status != "ok" and not causes:
            causes = [Cause.TOO_FEW_NONMEMBERS]
        codes[row.Index] = SEPARATOR.join(causes) or np.nan
    return pd.Series(codes, dtype=object)
