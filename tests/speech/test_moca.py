from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from torch.nn import functional

from fedmm_audit.config.merging import merge_settings
from fedmm_audit.config.speech import MocaSettings
from fedmm_audit.config.variants import resolve_setup
from fedmm_audit.data.noise import apply_noise
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import RecordOverrides
from fedmm_audit.data.speech_model import speech_model
from fedmm_audit.data.transcripts import decode_transcripts, is_transcribed, pack, replace_rows
from fedmm_audit.defenses import accounting
from fedmm_audit.errors import InputError
from fedmm_audit.federation.relabelling import relabel, search_hypotheses
from fedmm_audit.federation.self_training import Curriculum
from fedmm_audit.federation.state import State
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.streams import derive_rng
from fedmm_audit.tasks.error_rates import error_rates

MOCA = {"supervised_rounds": 2, "curriculum": "none"}
PRIVATE = {"name": "dp_sgd", "noise_multiplier": 1.0, "clip": 0.1, "client_size": 20}


@pytest.fixture
def built(clips, tiny_model, speech_cache):
    @contextmanager
    def build(changes=None, edit=lambda data: data):
        base = {
            "data": str(clips),
            "model": {"speech": {"name": tiny_model}},
            "train": {"rounds": 4, "clients_per_round": 3, "batch_size": 4, "moca": MOCA},
            "noise": {"missing_label": 0.5},
        }
        setup = resolve_setup(merge_settings(base, changes or {}))
        data = prepare(setup.data, speech_cache, speech=setup.model.speech)
        with assemble(setup, edit(apply_noise(data, setup.noise, 0)), 0) as parts:
            yield parts

    return build


def trained(federation, schedule, rounds, state=None):
    state = state or federation.initial_state()
    while state.round <= rounds:
        state = federation.run_round(state, schedule.cohort(state.round)).state
    return state


def lesson_of(federation, randomness=True, **settings):
    model, rng = federation.model, derive_rng(0, "test") if randomness else None
    return relabel(model, model.initial_weights, federation.records, MocaSettings(**settings), rng)


def unlabelled(federation):
    return np.flatnonzero(~is_transcribed(federation.records.labels))


def test_error_rates_count_edits_over_all_that_was_said():
    rates = error_rates(["sitting", "a b c d"], ["kitten", "a c"])
    assert (rates["wer"][0], rates["cer"][0]) == pytest.approx(((1 + 2) / 3, (3 + 4) / 9))


@pytest.mark.parametrize("finetune", [False, True])
def test_the_pretrained_head_gives_the_models_own_logits(built, clips, tiny_model, finetune):
    import transformers

    network = transformers.AutoModelForCTC.from_pretrained(tiny_model)
    speech = {"head": "pretrained", "finetune": finetune}
    with built({"model": {"speech": speech}}) as (federation, _):
        model, records, rows = federation.model, federation.records, np.arange(4)
        logits = model.map_logits(model.initial_weights, records, rows, lambda logits, *_: logits)
        heard = decode_transcripts(
            model.predict(model.initial_weights, records, rows), model.schema.classes
        )
    for row in rows:
        waveform = speech_model(tiny_model).read_waveform(clips.with_name(f"{row}.wav"), 1)
        expected = network(torch.from_numpy(waveform.T)).logits[0, :, [2, 1, 3, 4, 5]].detach()
        torch.testing.assert_close(logits[row][: len(expected)], expected)
        path = expected.argmax(1).unique_consecutive().tolist()
        assert heard[row].split() == "".join("_a bc"[s] for s in path if s).split()


def test_more_layers_than_the_model_has_are_refused(built):
    with (
        pytest.raises(InputError, match="only 1 layers"),
        built({"model": {"speech": {"layers": 2}}}),
    ):
        pass


@pytest.mark.parametrize("weight", ["clip", "draw"])
def test_a_clips_gradient_is_that_of_its_draws_one_by_one(built, weight):
    with built() as (federation, _):
        model, row = federation.model, unlabelled(federation)[0]
        records = lesson_of(federation, weight=weight).records
    start = model.initial_weights.clone().requires_grad_()
    head = model.layout.split(start)
    features = torch.tensor(records.values["audio"][row, : records.lengths["audio"][row]])
    chances = functional.linear(features, *head.values()).log_softmax(1)
    counts = records.labels[row, :, 0] * (1 if weight == "draw" else 10)
    assert 1 < np.count_nonzero(counts) <= counts.sum() == pytest.approx(10)
    loss = 0
    for symbols in records.labels[row, :, 1:].repeat(counts.round().astype(int), axis=0):
        target = torch.tensor(symbols[symbols > 0]).long()
        loss += functional.ctc_loss(chances, target, [len(chances)], [len(target)])
    expected = torch.autograd.grad(loss / (1 if weight == "draw" else 10), start)[0]
    actual = model.compute_gradients(
        model.initial_weights[None], gather_batch(model.schema, records, [np.array([row])])
    )
    torch.testing.assert_close(actual[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sampling", ["probability", "uniform"])
def test_draws_follow_the_beams_probabilities_or_none(built, sampling):
    with built() as (federation, _):
        model, rows = federation.model, unlabelled(federation)
        hypotheses = search_hypotheses(
            model, model.initial_weights, federation.records, rows, 32, 4
        )
        drawn, expected = (
            lesson_of(federation, luck, draws=4000, hypotheses=4, sampling=sampling).records
            for luck in (True, False)
        )
    chances = softmax([[hypothesis.score for hypothesis in each] for each in hypotheses], axis=1)
    assert np.ptp(chances) > 0.15
    expected_weights = chances if sampling == "probability" else np.full(chances.shape, 0.25)
    # An empty hypothesis keeps its share of the draws, and is not trained on.
    expected_weights = pack(
        [
            [(share, h.symbols) for share, h in zip(*pair, strict=True) if h.symbols]
            for pair in zip(expected_weights, hypotheses, strict=True)
        ]
    )[..., 0]
    assert not expected_weights.all()
    np.testing.assert_allclose(expected.labels[rows, :, 0], expected_weights, atol=1e-6)
    np.testing.assert_allclose(drawn.labels[rows, :, 0], expected_weights, atol=0.035)


def test_one_hypothesis_without_a_curriculum_is_one_best_self_training(built):
    with built({"train": {"moca": {"hypotheses": 1}}}) as parts:
        moca = trained(*parts, 4)
    with built({"train": {"moca": None}}) as (federation, schedule):
        teacher, rows = trained(federation, schedule, 2), unlabelled(federation)
        hypotheses = search_hypotheses(
            federation.model, teacher.weights, federation.records, rows, 32, 10
        )
        best = pack(
            [
                [(1, max(clip_hypotheses, key=lambda h: h.score).symbols)]
                for clip_hypotheses in hypotheses
            ]
        )
        heard = best[:, 0, 1] > 0
        labels = replace_rows(federation.records.labels, rows[heard], best[heard])
        edits = RecordOverrides(labels, federation.records.lengths)
        supervised = trained(federation, schedule, 4, teacher)
    with built({"train": {"moca": None}}, lambda data: replace(data, edits=edits)) as parts:
        plain = trained(*parts, 4, teacher)
    assert torch.equal(moca.weights, plain.weights)
    assert not torch.allclose(moca.weights, supervised.weights)


def test_curricula_order_each_epoch_by_rate_and_uncertainty(built):
    with built({"train": {"epochs": 2}}) as (federation, _):
        model, records, held = federation.model, federation.records, federation.clients[0]
        rows, frames = unlabelled(federation), records.lengths["audio"]
        rate, reverse, unsure = (
            lesson_of(federation, draws=1, **overrides)
            for overrides in ({}, {"reverse": True}, {"curriculum": "rate_and_uncertainty"})
        )
        plain = replace(federation.pipeline.procedure, records=rate.records)
    symbols = np.count_nonzero(rate.records.labels[:, 0, 1:], axis=1)
    np.testing.assert_allclose(rate.difficulty, symbols / frames)
    hypotheses = search_hypotheses(model, model.initial_weights, records, rows, 32, 10)
    doubt = np.ones(len(records))
    for row, clip_hypotheses in zip(rows, hypotheses, strict=True):
        chances = dict(
            zip(dict(clip_hypotheses), softmax(list(dict(clip_hypotheses).values())), strict=True)
        )
        doubt[row] = 1 / chances[tuple(rate.records.labels[row, 0, 1 : 1 + symbols[row]])]
    np.testing.assert_allclose(unsure.difficulty, doubt * symbols / frames)
    for lesson, sign in ((rate, 1), (reverse, -1)):
        batches = Curriculum(plain, lesson.difficulty).batches(held, derive_rng(0, "test"))
        for epoch in np.concatenate(batches).reshape(2, -1):
            assert sorted(epoch) == sorted(held)
            assert (sign * np.diff(rate.difficulty[epoch]) >= 0).all()


@pytest.mark.parametrize("finetune", [False, True])
def test_dp_sgd_clips_a_clip_with_all_its_hypotheses_as_one_record(built, finetune):
    changes = {"defense": PRIVATE, "model": {"speech": {"finetune": finetune}}}
    with built(changes) as (federation, _):
        model, rows = federation.model, unlabelled(federation)[:3]
        records = lesson_of(federation, weight="draw").records
        private = replace(federation.pipeline.procedure, records=records)
    assert (np.count_nonzero(records.labels[rows, :, 0], axis=1) > 1).all()
    start, rng = model.initial_weights[None], derive_rng(0, "test")
    each = torch.cat(
        [
            model.compute_gradients(start, gather_batch(model.schema, records, [rows[[n]]]))
            for n in range(3)
        ]
    )
    assert each.norm(dim=1).min() > 1
    assert (each != 0).float().mean() > 0.9
    expected = (0.1 * functional.normalize(each)).sum(0)
    torch.testing.assert_close(private.clipped_sums([rows], [rng], start)[0], expected)


def test_a_clips_hypotheses_depend_on_no_other_clip(built):
    with built() as (federation, _):
        rows, labels = unlabelled(federation), federation.records.labels.copy()
        labels[rows[:-3]] = labels[0]
        fewer = replace(federation, records=replace(federation.records, labels=labels))
        before, after = (
            lesson_of(variant).records.labels[rows[-3:]] for variant in (federation, fewer)
        )
    np.testing.assert_array_equal(before[before > 0], after[after > 0])


def test_epsilon_covers_both_trainings(built):
    with built({"defense": PRIVATE, "train": {"clients_per_round": 1.0}}) as (federation, schedule):
        spent = int(trained(federation, schedule, 4).ledger.max())
        (guarantee,) = federation.pipeline.accountants[0](spent)
    assert guarantee.epsilon == accounting.epsilon(1.0, 4 / 20, 4 * 5, 1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        *({"train": {"optimizer": name}} for name in ("fedsgd", "fedprox", "fedrs", "scaffold")),
        {"defense": [{"name": "pruning", "error_feedback": True}, "secagg"]},
        {"defense": PRIVATE},
        {"train": {"moca": {"curriculum": "rate"}, "local_steps": 7}},
        {"model": {"speech": {"finetune": True}}, "train": {"clients_per_round": 1}},
    ],
)
def test_a_saved_state_replays_the_second_training(built, tmp_path, changes):
    with built(changes) as (federation, schedule):
        (before := trained(federation, schedule, 3)).save(tmp_path / "state")
        after = trained(federation, schedule, 4, before)
    with built(changes) as parts:
        replayed = trained(*parts, 4, State.load(tmp_path / "state", 4))
    assert torch.equal(after.weights, replayed.weights)
    assert not torch.equal(after.weights, before.weights)
