"""Seeded property tests of settings, splits and defenses."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.policy import load_policy
from fedmm_audit.config.presets import to_yaml
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data import manifest
from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.prepare import discard_message
from fedmm_audit.data.splits import merge_linked, split_corpus
from fedmm_audit.defenses.clipping import Clipping
from fedmm_audit.defenses.pruning import Pruning
from fedmm_audit.defenses.quantization import Quantization, Sign
from fedmm_audit.errors import InputError
from fedmm_audit.layout import Layout
from fedmm_audit.protocols import Context, Evidence, Upload


def seeded(examples):
    return settings(derandomize=True, database=None, deadline=None, max_examples=examples)


def dotted_keys(node, path=()):
    for key, value in node.items() if isinstance(node, dict) else ():
        yield ".".join((*path, key))
        yield from dotted_keys(value, (*path, key))


WORDS = st.sampled_from(
    ["", "1", "0.5", "no", "null", "name", "sweep", "none", "pruning", "dlg", "last", "é: #", "~x"]
)
VALUES = st.recursive(
    WORDS | st.sampled_from([None, True, -1, 0, 1, 7, 0.5, 1e-9, 1e30, float("nan")]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
KEYS = st.sampled_from(sorted(dotted_keys(load_scenario("smoke").resolved)))


@seeded(100)
@given(KEYS, VALUES)
def test_any_setting_is_refused_or_survives_being_saved(tmp_path_factory, key, value):
    try:
        resolved = load_scenario("smoke", {key: value}).resolved
    except InputError:
        return
    saved = tmp_path_factory.getbasetemp() / "saved.yaml"
    saved.write_text(to_yaml(resolved), encoding="utf-8")
    assert load_scenario(saved).resolved == resolved


@seeded(100)
@given(st.dictionaries(st.sampled_from(["metric", "max", "min", "name", "round"]), VALUES))
def test_any_rule_is_refused_or_has_a_finite_limit(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "policy.yaml"
    path.write_text(to_yaml({"rules": [{"metric": "psnr", "max": 1} | changes]}), encoding="utf-8")
    with suppress(InputError):
        (rule,) = load_policy(path).rules
        assert np.isfinite(max(rule.limits.values()))


@seeded(200)
@given(st.text(st.sampled_from('ab ,;"\n\r\0猫'), max_size=30))
def test_any_manifest_is_refused_or_has_one_entry_a_row(tmp_path_factory, body):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(f"label,text\na,b\n{body}".encode())
    with suppress(InputError):
        corpus = manifest.load_corpus(DataSettings(name=str(path)), discard_message)
        assert len(corpus.labels) == len(corpus.sources["text"].items) == len(set(corpus.locations))
        assert corpus.labels[0] == ("a",)


PAIRS = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 14)), min_size=1, max_size=40)


@seeded(60)
@given(PAIRS, st.integers(0, 9))
def test_splits_cover_each_record_once_and_keep_subjects_whole(pairs, seed):
    clients, subjects = np.array(pairs).astype(str).T
    corpus = Corpus({}, [("a",)] * len(pairs), ("a",), clients=clients, subjects=subjects)
    if len(set(subjects)) == 1:
        with pytest.raises(InputError, match="single subject"):
            split_corpus(corpus, DataSettings(seed=seed))
        return
    rows = split_corpus(corpus, DataSettings(seed=seed))
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(pairs)))
    assert sum(len(set(subjects[indices])) for indices in rows.values()) == len(set(subjects))
    assert min(len(rows["train"]), len(rows["test"])) > 0


@seeded(60)
@given(PAIRS)
def test_linked_groups_get_the_lowest_number_that_they_reach(pairs):
    groups, units = np.array(pairs).T
    linked = (groups == groups[:, None]) | (units == units[:, None])
    reached = np.linalg.matrix_power(linked, len(pairs))
    assert merge_linked(groups, units).tolist() == [groups[indices].min() for indices in reached]


LAYOUT = Layout({"matrix": (3, 4), "bias": (3,), "scalar": (1,)})
UPDATES = arrays(np.float32, LAYOUT.size, elements=st.floats(-1024, 1024, width=32)).map(
    torch.from_numpy
)


def context():
    return Context(LAYOUT, 1, 0, np.random.default_rng(0))


@seeded(60)
@given(UPDATES, st.floats(0, 0.99), st.sampled_from(["tensor", "global"]))
def test_what_attackers_are_told_of_pruning_and_signs_holds_for_any_update(update, ratio, scope):
    for defense in (Pruning(ratio=ratio, scope=scope), Sign()):
        sent = defense.client_update(update.clone(), context())
        observed, upload = Evidence(sent, sent, sent, 0 * sent), Upload(sent, (0,), (1,), (1.0,))
        evidence = defense.explain(observed, upload, context())
        assert (evidence.low - 1e-30 <= update).all()
        assert (update <= evidence.high + 1e-30).all()


@seeded(60)
@given(UPDATES, st.floats(1e-3, 1e3), st.integers(2, 16))
def test_clipping_and_quantization_keep_their_bounds_for_any_update(update, clip, bits):
    clipped = Clipping(clip=clip).client_update(update.clone(), context())
    assert float(clipped.norm()) == pytest.approx(min(clip, float(update.norm())), rel=1e-4)
    errors = Quantization(bits=bits).client_update(update.clone(), context()) - update
    assert errors.abs().max() <= 1.01 * update.abs().max() / (2 ** (bits - 1) - 1) + 1e-30
