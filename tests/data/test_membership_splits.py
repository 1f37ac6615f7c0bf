from dataclasses import replace

import numpy as np
import pytest

import toy
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.attributes import binarize_attributes, compute_majority_value
from fedmm_audit.data.membership_splits import (
    build_candidates,
    draw_membership_mask,
    draw_shadow_membership_mask,
    select_members,
)
from fedmm_audit.data.prepare import prepare
from fedmm_audit.errors import InputError


def test_record_masks_keep_every_client_and_never_split_a_recording(cache):
    data = prepare(load_scenario("fusion_benchmark").variants[0].setup.data, cache)
    candidates = build_candidates(data, "record")
    membership_mask = draw_membership_mask(candidates, 0)
    membership_split, positions = select_members(data, candidates, membership_mask)
    assert positions.tolist() == list(range(len(data.clients)))
    trained = np.concatenate(membership_split.clients)
    assert np.array_equal(
        np.isin(candidates.rows, trained), membership_mask[candidates.candidate_indices]
    )
    excluded_rows = np.setdiff1d(np.concatenate(data.clients), trained)
    assert len(excluded_rows)
    assert not set(data.blocks[excluded_rows]) & set(data.blocks[trained])
    assert (
        membership_split.digest
        != select_members(data, candidates, draw_membership_mask(candidates, 1))[0].digest
    )


@pytest.mark.parametrize("unit", ["client", "subject"])
def test_whole_clients_and_subjects_are_sampled(tmp_path, unit):
    subjects = np.arange(64) // 2
    data = toy.dataset(tmp_path, (4,) * 6, subjects=subjects)
    candidates = build_candidates(data, unit)
    membership_split, positions = select_members(
        data, candidates, draw_membership_mask(candidates, 0)
    )
    groups = (subjects if unit == "subject" else np.arange(64) // 4)[
        np.concatenate(membership_split.clients)
    ]
    assert set(np.unique(groups, return_counts=True)[1]) == {2 if unit == "subject" else 4}
    assert len(set(groups)) == draw_membership_mask(candidates, 0).sum()
    assert all(
        set(a) <= set(data.clients[b])
        for a, b in zip(membership_split.clients, positions, strict=True)
    )


def test_masks_are_fair_and_shadows_hold_each_candidate_half_the_time(tmp_path):
    candidates = build_candidates(
        toy.dataset(tmp_path, (2001,), toy.schema_of(["vector"])), "record"
    )
    shadows = np.array([draw_shadow_membership_mask(candidates, number) for number in range(8)])
    assert (shadows.sum(0) == 4).all()
    assert abs(draw_membership_mask(candidates, 0).mean() - 0.5) < 0.035
    assert np.abs((shadows == draw_membership_mask(candidates, 0)).mean(1) - 0.5).max() < 0.04


@pytest.mark.parametrize(
    ("unit", "cause"), [("record", "membership=client"), ("subject", "column")]
)
def test_data_without_candidates_are_rejected(tmp_path, unit, cause):
    with pytest.raises(InputError, match=cause):
        build_candidates(toy.dataset(tmp_path, (1,) * 6), unit)


def test_arms_are_clients_and_the_attackers_subjects_are_not_the_victims(cache):
    data = prepare(load_scenario("attribute_inference").variants[0].setup.data, cache)
    pairs = [
        set(zip(data.subjects[r], data.attributes["arm"][r], strict=True)) for r in data.clients
    ]
    assert {len(pair) for pair in pairs} == {1}
    assert not set(data.subjects[data.aux]) & set(data.subjects[np.concatenate(data.clients)])


def test_attributes_become_binary_targets(tmp_path):
    data = toy.dataset(tmp_path, (4,))
    columns = {"a": ["x", "y", ""], "b": ["p", "q", "r"], "age": list("1234567")}
    targets = binarize_attributes(
        replace(data, attributes={k: np.resize(v, 44) for k, v in columns.items()})
    )
    assert sorted(targets) == ["attr_a", "attr_age>4", "attr_b=p", "attr_b=q", "attr_b=r"]
    assert compute_majority_value(targets["attr_a"], np.arange(4)) == 1
    assert np.isnan(compute_majority_value(targets["attr_a"], np.arange(3)))
