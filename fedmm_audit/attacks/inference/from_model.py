"""Membership from a released model's confidence in each record's label. Higher means member.

A confidence is the label's log odds. `shadows` holds a row of them for each shadow model, and
`inside` says which records that shadow was trained on.
"""

import numpy as np
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedmm_audit.attacks.inference.inputs import MembershipKnowledge, MembershipObservation
from fedmm_audit.config.attacks import LiraAttack, LossAttack, RmiaAttack

_SMALLEST = 1e-30
_BLENDS = np.linspace(0, 1, 11)


def run_loss(
    attack: LossAttack,
    observation: MembershipObservation,
    knowledge: MembershipKnowledge,
    _: object,
) -> np.ndarray:
    return _select_records(observation, knowledge, knowledge.candidate_rows)[0]


def run_lira(
    attack: LiraAttack,
    observation: MembershipObservation,
    knowledge: MembershipKnowledge,
    _: object,
) -> np.ndarray:
    return compute_lira_scores(
        *_select_records(observation, knowledge, knowledge.candidate_rows), attack.online
    )


def run_rmia(
    attack: RmiaAttack,
    observation: MembershipObservation,
    knowledge: MembershipKnowledge,
    _: object,
) -> np.ndarray:
    rows = np.concatenate([knowledge.candidate_rows, knowledge.aux_rows])
    is_public = np.arange(len(rows)) >= len(knowledge.candidate_rows)
    columns = _select_records(observation, knowledge, rows)
    return compute_rmia_scores(*columns, is_public, attack.online, attack.gamma)[~is_public]


def _select_records(
    observation: MembershipObservation, knowledge: MembershipKnowledge, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    assert observation.confidences is not None
    return (
        observation.confidences[rows],
        knowledge.shadow_confidences[:, rows],
        knowledge.shadow_masks[:, rows],
    )


def compute_lira_scores(
    target: np.ndarray, shadows: np.ndarray, inside: np.ndarray, online: bool
) -> np.ndarray:
    """Carlini et al. (2022), with one variance for all records, as few shadows need."""

    def compute_z_scores(used: np.ndarray) -> np.ndarray:
        means = shadows.mean(0, where=used)
        variance = np.square(shadows - means).sum(where=used) / (used.sum() - len(means))
        return (target - means) / np.sqrt(variance + 1e-12)

    if not online:
        return compute_z_scores(~inside)
    # The likelihood ratio's logarithm, less a term that all records share.
    return (compute_z_scores(~inside) ** 2 - compute_z_scores(inside) ** 2) / 2


def compute_rmia_scores(
    target: np.ndarray,
    shadows: np.ndarray,
    inside: np.ndarray,
    public: np.ndarray,
    online: bool,
    gamma: float,
) -> np.ndarray:
    """Zarifzadeh et al. (2024): the share of `public` records whose ratio a record's beats."""
    probabilities, references = expit(target), expit(shadows)
    if online:
        ratios = probabilities / (references.mean(0) + _SMALLEST)
    else:
        # The first shadow stands in for the target, and the other pairs for its references.
        blend = max(
            _BLENDS,
            key=lambda blend: roc_auc_score(
                inside[0, ~public],
                _offline_ratios(references[0], references[2:], inside[2:], blend)[~public],
            ),
        )
        ratios = _offline_ratios(probabilities, references, inside, blend)
    beaten = np.searchsorted(np.sort(ratios[public]), ratios / gamma) / max(1, public.sum())
    # Many records beat every public one. Their own ratios order them.
    return beaten + 1e-6 * np.log(ratios + _SMALLEST)


def _offline_ratios(
    probabilities: np.ndarray, references: np.ndarray, inside: np.ndarray, blend: float
) -> np.ndarray:
    outside = references.mean(0, where=~inside)
    return probabilities / (((1 + blend) * outside + 1 - blend) / 2 + _SMALLEST)
