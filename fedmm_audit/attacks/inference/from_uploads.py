"""Membership from uploads: FedMIA, adapted to what the training algorithm sends."""

from collections.abc import Iterator

import numpy as np
import torch

from fedmm_audit.attacks.exchange import subtract_generated_term
from fedmm_audit.attacks.inference.fedmia import compute_fedmia_scores
from fedmm_audit.attacks.inference.inputs import (
    MembershipKnowledge,
    MembershipObservation,
    MembershipScores,
)
from fedmm_audit.attacks.inference.label_counts import with_label_counts
from fedmm_audit.attacks.inference.labeller import Labeller
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.config.attacks import FedMiaAttack
from fedmm_audit.federation.sharing import build_sharing
from fedmm_audit.limitations import Cause, Limitations, limit_if
from fedmm_audit.protocols import Context, Evidence, LabelCounts, Observation, Upload
from fedmm_audit.tasks.ctc import CtcTask


def run_fedmia(
    attack: FedMiaAttack,
    observation: MembershipObservation,
    knowledge: MembershipKnowledge,
    _: object,
) -> MembershipScores:
    model, records, train = knowledge.model, knowledge.records, knowledge.train
    clients, rows = knowledge.client_rows, knowledge.candidate_rows
    label_counts: dict[int, LabelCounts] = {}
    public = AttackerKnowledge(model, train, (), records.take(rows[:0]), knowledge.fixed_steps)

    def iter_rounds() -> Iterator[Observation]:
        for item in observation.rounds:
            label_counts.update(
                {u.clients[0]: u.label_counts for u in item.uploads if u.label_counts}
            )
            yield subtract_generated_term(item, public)

    sharing = build_sharing(model, train)
    shared = sharing.expand_update(torch.ones(sharing.layout.size))
    shared[model.layout.parameter_count :] = 0
    labeller = Labeller(model, records, train) if isinstance(model.task, CtcTask) else None
    pruned = any(defense.name == "pruning" for defense in knowledge.defenses)
    scores = compute_fedmia_scores(
        iter_rounds(), model, records, clients, attack, labeller, shared, pruned
    )
    if label_counts and knowledge.unit != "client":
        scores = with_label_counts(scores, label_counts, clients, records.labels, rows)
    # The generated term reaches only the last layer.
    drift = limit_if(label_counts and not model.has_backbone, Cause.UNKNOWN_DRIFT, "fedgen")
    return MembershipScores(scores[rows], drift + _check_defenses(knowledge))


def _check_defenses(knowledge: MembershipKnowledge) -> Limitations:
    """Empty if every defense implements `explain`, and so only perturbs or scales an update."""
    layout = knowledge.model.layout
    ones = torch.ones(layout.size)
    evidence, upload = Evidence(ones, ones, ones, 0 * ones), Upload(ones, (0,), (1,), (1.0,))
    context = Context(layout, 1, 0, np.random.default_rng(0))
    explained = (defense.explain(evidence, upload, context) for defense in knowledge.defenses)
    return tuple(limitation for result in explained for limitation in result.limitations)
