import json

import pytest

from fedmm_audit.config.attacks import BuiltInAttack
from fedmm_audit.scoring.verdicts import SCALES
from output_versions import (
    RECORD,
    are_outputs_equal,
    compute_attack_outputs,
    compute_metric_outputs,
)


def check_record(name, version, outputs):
    recorded = json.loads(RECORD.read_text())[name]
    assert recorded["version"] == version, "Run python tests/output_versions.py"
    assert any(outputs), f"The outputs of {name} are all zero, so a change would not show."
    assert are_outputs_equal(outputs, recorded["outputs"]), f"Raise the version of {name}."


@pytest.mark.parametrize("name", BuiltInAttack.get_classes())
def test_an_attacks_outputs_change_only_with_its_version(tmp_path, name):
    check_record(
        name,
        BuiltInAttack.get_classes()[name].output_version,
        compute_attack_outputs(name, tmp_path),
    )


def test_a_metrics_outputs_change_only_with_its_version(tmp_path):
    for metric, outputs in compute_metric_outputs(tmp_path).items():
        check_record(metric, SCALES[metric].version, outputs)
