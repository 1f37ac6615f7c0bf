import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter1d

import toy
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.lbfgs import minimize_with_lbfgs
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.data.records import Modality, Schema
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.runner.uploads import observe
from fedmm_audit.scoring import similarity
from toy_attacks import first_round, reconstruct

QUICK = {"name": "adaptive", "steps": 6, "prior_steps": 3, "matching_steps": 2}


@pytest.mark.parametrize("optimizer", ["fedavg", "scaffold"])
@pytest.mark.parametrize(
    "defense", [[], ["pruning"], [{"name": "secagg", "threshold": 1}]], ids=str
)
def test_evidence_brackets_the_true_gradient(tmp_path, defense, optimizer):
    data = toy.dataset(tmp_path, sizes=(3, 2))
    federation, schedule = toy.federation(
        data, defense, optimizer=optimizer, weight_decay=0.01, rounds=1
    )
    state = toy.train(federation, schedule)[0].state
    observation = federation.run_round(state, Cohort((0,))).observation
    knowledge = AttackerKnowledge(
        federation.model, federation.settings, federation.pipeline.defenses, None
    )
    evidence = ObservationModel(observation, knowledge).compute_gradient_bounds(
        observation.uploads[0]
    )
    assert (not evidence.limitations) == (optimizer == "fedavg" or not federation.hides_updates)
    truth = federation.model.compute_gradients(
        state.weights[None], gather_batch(data.schema, data.open(), [data.clients[0]])
    )
    outside = [
        evidence.tensors[k].excess(g).abs().max()
        for k, g in federation.model.layout.split(truth[0]).items()
    ]
    assert (max(outside) < 1e-6) == (not evidence.limitations)


@pytest.mark.parametrize(
    "defense",
    [
        [],
        [{"name": "pruning", "ratio": 0.7}],
        [{"name": "clipping", "clip": 1e-3}],
        ["sign"],
        [{"name": "quantization", "bits": 8}],
        [{"name": "gaussian", "deviation": 1e-7}],
    ],
    ids=str,
)
@pytest.mark.parametrize("decay", [0, 1e-5])
def test_words_and_labels_are_read_through_defenses(tmp_path, defense, decay):
    data = toy.dataset(tmp_path, (1, 1, 1, 1), toy.schema_of(["tokens"]), missing=0)
    federation, _ = toy.federation(
        data, defense, {"dropout": 0.1, "embedding": 24}, weight_decay=decay
    )
    reconstructions = reconstruct("adaptive", federation, data, first_round(federation))
    for rows, guess in zip(data.clients, reconstructions, strict=True):
        client_records = data.open().take(rows)
        words, read = set(client_records.values["tokens"].flat) - {0}, guess["tokens"].values
        assert set(read[: len(words)]) == words
        # Under noise, one absent word passes the threshold in a fifth of all updates.
        assert len(read) <= len(words) + ("gaussian" in str(defense))
        assert guess["label"].values.argmax() == client_records.labels[0]
        assert not guess["tokens"].limitations


@pytest.mark.parametrize("multi_label", [False, True])
def test_label_counts_of_batches_with_repeats(tmp_path, multi_label):
    data = toy.dataset(tmp_path, (1, 4, 8), toy.schema_of(["tokens"], multi_label), missing=0)
    federation, _ = toy.federation(data, batch_size=8)
    reconstructions = reconstruct("adaptive", federation, data, first_round(federation))
    for rows, guess in zip(data.clients, reconstructions, strict=True):
        assert (
            guess["label"].values.tolist()
            == data.schema.targets(data.open().labels[rows]).sum(0).tolist()
        )


def test_a_secure_sum_of_multi_step_clients_gives_away_their_words(tmp_path):
    data = toy.dataset(tmp_path, (5, 6), toy.schema_of(["tokens"]), missing=0)
    federation, _ = toy.federation(data, ["secagg"])
    (guess,) = reconstruct("adaptive", federation, data, first_round(federation))
    assert similarity.token_f1(data.open().values["tokens"][:11], guess["tokens"].values) == 1


@pytest.mark.parametrize("settings", ["adaptive", {"name": "dlg", "steps": 150}], ids=str)
def test_both_attacks_recover_a_dense_layers_input(tmp_path, settings):
    data = toy.dataset(tmp_path, (1, 1, 1, 1), toy.schema_of(["vector"]), missing=0)
    federation, _ = toy.federation(data, model={"hidden": 32, "fusion": "concat"})
    reconstructions = reconstruct(settings, federation, data, first_round(federation))
    guesses = np.concatenate([guess["vector"].values for guess in reconstructions])
    assert np.diag(similarity.snr(data.open().values["vector"][:4], guesses, None)).max() > 25


def signal_data(directory, shape, lengths):
    schema = Schema((Modality("signal", "signal", "signal", shape),), ("a", "b", "c"))
    data = toy.dataset(directory, (1, 1), schema, missing=0)
    records = data.open().take(np.arange(42))
    records.lengths["signal"][:] = np.resize(lengths, 42)
    noise = np.random.default_rng(0).normal(size=(42, *shape))
    used = np.arange(shape[0]) < records.lengths["signal"][:, None]
    records.values["signal"][:] = gaussian_filter1d(2 * noise, 1, axis=1) * used[..., None]
    records.save(directory)
    return data


@pytest.mark.parametrize(("shape", "lengths"), [((64, 3), [64]), ((90, 40), [48, 64, 90])])
def test_one_signal_is_solved_for_despite_dropout(tmp_path, shape, lengths):
    data = signal_data(tmp_path, shape, lengths)
    federation, _ = toy.federation(
        data, model={"filters": (32, 64, 128), "hidden": 32, "dropout": 0.1}
    )
    reconstructions = reconstruct(QUICK, federation, data, first_round(federation))
    client_records = data.open().take(np.arange(2))
    guesses = np.concatenate([guess["signal"].values for guess in reconstructions])
    assert (
        np.diag(
            similarity.snr(
                client_records.values["signal"], guesses, client_records.lengths["signal"]
            )
        ).min()
        > 30
    )


def test_a_defense_that_upsets_the_solution_leaves_signals_unjudged(tmp_path):
    data = signal_data(tmp_path, (64, 3), [64])
    federation, _ = toy.federation(
        data, [{"name": "pruning", "ratio": 0.99}], {"filters": (32, 64, 128)}
    )
    for guess in reconstruct(QUICK, federation, data, first_round(federation)):
        assert guess["signal"].limitations
        assert not guess["label"].limitations


def test_victims_never_share_a_sum_and_absent_ones_are_probes(tmp_path):
    data = toy.dataset(tmp_path, sizes=(1,) * 8)
    for defense, real in (([], 3), (["secagg"], 1)):
        federation, schedule = toy.federation(data, defense, clients_per_round=3)
        views = observe(federation, schedule, federation.initial_state(), list(range(8)))
        assert all(client in upload.clients for client, (upload, *_) in views.items())
        assert len({id(upload) for upload, *_ in views.values()}) == 8
        sent = [client for client, (_, probe, _) in views.items() if not probe]
        assert len(sent) == real
        assert set(sent) <= set(schedule.cohort(1).clients)


def test_batched_lbfgs_follows_torchs():
    torch.manual_seed(0)
    matrices, start = torch.randn(3, 30, 20) / 4, torch.randn(3, 20)

    def loss_of(points, problems):
        return ((matrices[problems] @ points.unsqueeze(2)).square() + 1).sqrt().sum((1, 2))

    def objective(points, problems):
        losses = loss_of(points := points.detach().requires_grad_(), problems)
        return losses.detach(), torch.autograd.grad(losses.sum(), points)[0]

    solution, _ = minimize_with_lbfgs(objective, start, steps=12, stall_limit=99, history=4)
    for problem in torch.arange(3)[:, None]:
        point, visited = start[problem], []

        def closure(point=point, problem=problem, visited=visited):
            loss, point.grad = objective(point, problem)
            visited.append((float(loss), point.clone()))
            return loss[0]

        torch.optim.LBFGS([point], max_iter=12, max_eval=99, history_size=4).step(closure)
        torch.testing.assert_close(
            solution[problem], min(visited, key=lambda v: v[0])[1], atol=1e-3, rtol=0
        )
