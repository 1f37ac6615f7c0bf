"""A finished run, and the columns of its tables. Each table starts with `variant` and one column
for each swept key."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.attacks import BuiltInAttack

FORMAT = 2
ALL_CLIENTS = "all"
"""The band of attacks on the whole run: membership and attribute inference."""
WORST_CASE_ROUND = 0
"""Sentinel round of a worst-case slice, whose uploads come from any round. It is never stored."""

_SLICE = ["attack", "observer", "round", "victims", "modality", "metric"]
RESULT_COLUMNS = [
    *_SLICE,
    *("value", "ci_low", "ci_high", "n", "unit", "delta", "baseline", "status"),
    *("verdict", "gain", "gain_low", "gain_high", "defense_aware", "probes", "target", "assumes"),
    *("worst_case", "p_value", "limitations", "limitation_details"),
    "configuration",
]
SAMPLE_COLUMNS = [
    *_SLICE,
    *("seed", "victim", "value", "baseline", "member", "probe", "defense_aware", "finite"),
    *("test_variance", "test_units", "test_unit", "unit", "delta", "target"),
    *("worst_case", "near_copy", "limitations"),
    "configuration",
]
PER_COLUMN_COLUMNS = [
    *("attack", "round", "victims", "modality", "metric", "column"),
    *("value", "ci_low", "ci_high", "n", "baseline", "worst_case", "configuration"),
]
CURVE_COLUMNS = ["seed", "round", "split", "metric", "value", "configuration"]


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]
    """`config.yaml`"""
    metadata: dict[str, Any]
    """`run.json`"""
    results: pd.DataFrame
    samples: pd.DataFrame
    curves: pd.DataFrame
    examples: list[dict[str, Any]]
    """Records and their reconstructions; empty unless the report may show them."""
    columns: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The scores of each column of tabular data; empty for other data."""

    @property
    def attacks(self) -> list[dict[str, Any]]:
        """Each attack's settings and declaration. In a run that stored no declarations, every
        plug-in reconstructs."""
        stored, built_in = self.metadata.get("attack_declarations", {}), BuiltInAttack.get_classes()
        return [
            settings
            | built_in.get(settings["name"], Attack).get_declaration()
            | stored.get(settings["label"], {})
            for settings in self.settings["attacks"]
        ]
