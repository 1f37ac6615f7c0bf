"""Querying each client's local model under head-only sharing, which releases no model."""

from pathlib import Path

import numpy as np

from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.membership_splits import (
    Candidates,
    draw_shadow_membership_mask,
    select_members,
)
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.sharing import build_sharing
from fedmm_audit.federation.state import State
from fedmm_audit.runner.plan import RELEASED
from fedmm_audit.target.factory import build_target


def compute_local_confidences(
    setup: ExperimentConfig,
    data: Dataset,
    candidates: Candidates,
    members: np.ndarray,
    training_directory: Path,
    shadow: int | None,
) -> np.ndarray | None:
    """For each record, the confidence of the client that would hold it. Auxiliary records are
    dealt out in turn. `members` only tells which clients were left with no record at all."""
    if not (state_path := training_directory / RELEASED).exists():
        return None
    members = members if shadow is None else draw_shadow_membership_mask(candidates, shadow)
    model, records = build_target(data.schema, setup.model), data.open()
    state, sharing = State.load(state_path, 0), build_sharing(model, setup.train)
    new_indices = {
        old_index: new_index
        for new_index, old_index in enumerate(select_members(data, candidates, members)[1])
    }
    result = np.zeros(len(records))
    for client, client_rows in enumerate(data.clients):
        rows = np.concatenate([client_rows, data.aux[client :: len(data.clients)]])
        (weights,) = sharing.starts(state, [new_indices.get(client, -1)], state.weights)
        result[rows] = model.compute_confidences(weights, records, rows)
    return result
