from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch.nn import functional

import toy
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.adam import minimize_with_adam, step_decay
from fedmm_audit.attacks.reconstruction.distances import DISTANCES, EvidenceDistance
from fedmm_audit.attacks.reconstruction.gradient_matcher import DummyBatch, GradientMatcher, Unknown
from fedmm_audit.attacks.reconstruction.lbfgs import minimize_with_lbfgs
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.reconstruction.priors import Prior
from fedmm_audit.attacks.reconstruction.spectrum import ImageSpectrum
from fedmm_audit.config.parts import resolve_attacks
from fedmm_audit.data.records import LABELS
from fedmm_audit.errors import InputError
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.scoring import similarity
from toy_attacks import first_round, reconstruct

LENET = {"architecture": "lenet"}


def build_image_data(directory, sizes=(1, 1)):
    data = toy.dataset(directory, sizes, toy.schema_of(["pixels"]), missing=0)
    records = data.open().take(np.arange(len(data.open())))
    smooth = gaussian_filter(records.values["pixels"] - 0.5, 1, axes=(2, 3))
    records.values["pixels"][:] = (0.5 + 2 * smooth).clip(0, 1)
    records.save(directory)
    return data


def mean_psnr(data, guesses):
    truth = data.open().values["pixels"]
    scores = [
        similarity.psnr(truth[rows], guess)
        for rows, guess in zip(data.clients, guesses, strict=True)
    ]
    return np.mean([matrix.max(1).mean() for matrix in scores])


def attack(settings, data, defense=(), model=LENET, **train):
    """The gain in decibels on a grey image, and the guesses."""
    federation, _ = toy.federation(data, defense, model, **train)
    results = [
        reconstruction["pixels"]
        for reconstruction in reconstruct(settings, federation, data, first_round(federation))
    ]
    grey = [np.full((1, 3, 10, 10), 0.5)] * len(results)
    return mean_psnr(data, [result.values for result in results]) - mean_psnr(data, grey), results


def engine_for(federation, data, distance):
    """It searches for the images of the first client, and is given their labels."""
    records = data.open().take(data.clients[0])
    dummies = DummyBatch(
        {"pixels": Unknown(records.values["pixels"].shape)},
        {"pixels": torch.from_numpy(records.lengths["pixels"])[None]},
        {LABELS: torch.from_numpy(data.schema.targets(records.labels))[None]},
    )
    model = federation.model
    engine = GradientMatcher(model, model.initial_weights, federation.settings, dummies, distance)
    return engine, torch.from_numpy(records.values["pixels"]).view(1, -1)


def test_the_engine_repeats_local_training_and_differentiates_through_it(tmp_path):
    data = build_image_data(tmp_path, (3,))
    federation, _ = toy.federation(data, model=LENET, epochs=3, weight_decay=0.1, max_grad_norm=0.5)
    sent = first_round(federation).uploads[0].update[None]
    engine, truth = engine_for(
        federation, data, partial(DISTANCES["squared"], sent, torch.tensor(1))
    )
    assert engine.compute_matching_loss(truth) < 1e-9 * sent.square().sum()

    point = torch.full_like(truth, 0.5)
    gradient = engine.objective(point, torch.tensor([0]))[1]
    step = 0.02 * gradient / gradient.norm()
    rise = engine.compute_matching_loss(point + step) - engine.compute_matching_loss(point - step)
    assert float(rise) == pytest.approx(2 * float((gradient * step).sum()), rel=0.02)


@pytest.mark.parametrize("limit", [None, 0.5, 1e3])
def test_the_engines_single_step_matches_autograd(tmp_path, limit):
    data = build_image_data(tmp_path, (3,))
    federation, _ = toy.federation(data, model=LENET, weight_decay=0.1, max_grad_norm=limit)
    sent = first_round(federation).uploads[0].update[None]
    engine, truth = engine_for(federation, data, partial(DISTANCES["squared"], sent, 10))
    points, uploads = torch.cat((1 - truth, truth / 2)).requires_grad_(), torch.tensor([0, 0])
    loss, update, slope = engine._simulate_all_steps(
        engine.dummies.decode_points(points, uploads), uploads
    )
    expected = loss, torch.autograd.grad(update, points, slope)[0]
    for actual, reference in zip(engine.objective(points, uploads), expected, strict=True):
        assert (actual - reference).norm() < 1e-4 * reference.norm()


def test_each_upload_keeps_its_restart_of_least_loss():
    starts = torch.tensor([[3.0, 1.0], [2.0, 5.0], [4.0, 0.5]]).unsqueeze(2)
    engine = GradientMatcher(None, None, None, None, None)
    points, losses = engine.search(starts, lambda _, rows: (-rows, rows[:, 0]))
    assert (points.tolist(), losses.tolist()) == ([[-2], [-0.5]], [2, 0.5])


@pytest.mark.parametrize(
    ("name", "naive"),
    [
        ("squared", lambda a, b: (a - b).square().sum(1)),
        ("cosine", lambda a, b: 1 - functional.cosine_similarity(a, b)),
    ],
)
def test_distances_match_autograd(name, naive):
    torch.manual_seed(0)
    sent, factors, uploads = torch.randn(3, 9), torch.rand(9), torch.tensor([2, 0])
    updates = torch.randn(2, 9, requires_grad=True)
    expected = naive(updates * factors, sent[uploads] * factors)
    actual = DISTANCES[name](sent, factors, updates.detach(), uploads)
    torch.testing.assert_close(actual, (expected, torch.autograd.grad(expected.sum(), updates)[0]))


@pytest.mark.parametrize("defense", ["pruning", {"name": "clipping", "clip": 1e-3}], ids=str)
def test_only_the_true_update_fits_the_evidence(tmp_path, defense):
    data = build_image_data(tmp_path)
    plain, defended = (
        toy.federation(data, defenses, LENET, weight_decay=0)[0] for defenses in ([], [defense])
    )
    observation, train = first_round(defended), defended.settings
    knowledge = AttackerKnowledge(defended.model, train, defended.pipeline.defenses, None)
    evidence = [
        ObservationModel(observation, knowledge).compute_gradient_bounds(upload)
        for upload in observation.uploads
    ]
    distance = EvidenceDistance.from_evidence(
        evidence, train.lr, evidence[0].rescaled
    ).build_objective(1.0)
    updates = torch.stack([upload.update for upload in first_round(plain).uploads])
    assert distance(updates, torch.tensor([0, 1]))[0].max() < 1e-6
    assert distance(updates, torch.tensor([1, 0]))[0].min() > 1


def test_batched_signed_adam_follows_torchs():
    torch.manual_seed(0)
    goals, start = 2 * torch.randn(2, 6), torch.zeros(2, 6)

    def objective(points, problems):
        return (points - goals[problems]).square().sum(1), 2 * (points - goals[problems])

    box = (torch.tensor(-0.3), torch.tensor(9.0))
    solution, _ = minimize_with_adam(
        objective, start, 16, lambda done: 0.1 * step_decay(done), True, box
    )
    for problem in torch.arange(2)[:, None]:
        optimizer = torch.optim.Adam([point := start[problem]], 0.1)
        schedule, visited = torch.optim.lr_scheduler.MultiStepLR(optimizer, [6, 10, 14]), []
        for _ in range(16):
            loss, gradient = objective(point, problem)
            visited.append((float(loss), point.clone()))
            point.grad = gradient.sign()
            optimizer.step()
            schedule.step()
            point.clamp_(*box)
        torch.testing.assert_close(solution[problem], min(visited, key=lambda v: v[0])[1])


def test_caution_saves_a_search_whose_unit_steps_overshoot():
    def objective(points, _):
        root = (points.square() + 1).sqrt()
        return root.sum(1) - points.shape[1], points / root

    start = torch.linspace(-20, 30, 40).view(2, 20)
    assert minimize_with_lbfgs(objective, start, 60, 60)[1].max() > 1
    assert minimize_with_lbfgs(objective, start, 60, 60, cautious=True)[1].max() < 1e-3


def test_spectral_coordinates_and_edges_agree_with_the_prior(tmp_path):
    data = build_image_data(tmp_path)
    prior = Prior(data.schema.modalities[0], sample_auxiliary_records(data))
    spectrum, images = ImageSpectrum(prior), prior.examples[:2].clone().requires_grad_()
    torch.testing.assert_close(spectrum.decode(spectrum.encode(images)), images)
    slope = torch.autograd.grad(prior.compute_total_variation(images).sum(), images)[0]
    torch.testing.assert_close(slope / images[0].numel(), prior.compute_tv_gradient(images))


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "dlg", "steps": 200, "restarts": 2},
        {"name": "idlg", "steps": 200, "restarts": 2},
        {"name": "inverting_gradients", "steps": 200, "total_variation": 0.001},
    ],
    ids=str,
)
def test_each_preset_reconstructs_images_from_lenet(tmp_path, settings):
    assert attack(settings, build_image_data(tmp_path), max_grad_norm=None)[0] > 3


def test_a_box_needs_adam():
    with pytest.raises(InputError, match="need the optimizer adam"):
        resolve_attacks({"name": "dlg", "boxed": True})


@pytest.mark.parametrize(
    ("defense", "sizes", "train", "least"),
    [
        ([], (1, 1), {}, 20),
        ([{"name": "pruning", "ratio": 0.7}], (1, 1), {}, 10),
        ([{"name": "clipping", "clip": 1e-3}], (1, 1), {}, 20),
        ([], (2,), {"epochs": 2, "lr": 0.005}, 6),
    ],
    ids=str,
)
def test_adaptive_matches_lenet_through_defenses(tmp_path, defense, sizes, train, least):
    settings = {"name": "adaptive", "prior_steps": 0, "matching_steps": 120}
    gain, results = attack(settings, build_image_data(tmp_path, sizes), defense, **train)
    assert gain > least
    assert all(not result.limitations and np.isfinite(result.loss) for result in results)


def test_matching_falls_back_to_the_baseline_under_heavy_noise(tmp_path):
    data = build_image_data(tmp_path)
    settings = {"name": "adaptive", "prior_steps": 0, "matching_steps": 20}
    baseline = Prior(data.schema.modalities[0], sample_auxiliary_records(data)).baseline
    for result in attack(settings, data, [{"name": "gaussian", "deviation": 10}])[1]:
        assert similarity.psnr(baseline[None].numpy(), result.values) > 45


def test_matching_improves_on_a_short_search_despite_dropout(tmp_path):
    data, model = build_image_data(tmp_path), {"dropout": 0.2, "hidden": 32, "image_filters": (8,)}
    search = {"name": "adaptive", "prior_steps": 0, "steps": 20}
    before, after = (
        attack(search | more, data, model=model)[0] for more in ({}, {"matching_steps": 60})
    )
    assert after > before + 0.2


def test_matching_holds_every_other_form_of_input_fixed(tmp_path):
    data = toy.dataset(tmp_path, (1, 6))
    federation, _ = toy.federation(data, model={"dropout": 0.2})
    search = {"name": "adaptive", "prior_steps": 0, "steps": 3}
    observation = first_round(federation)
    for upload in observation.uploads:
        alone = replace(observation, uploads=(upload,))
        (before,) = reconstruct(search, federation, data, alone)
        (after,) = reconstruct(search | {"matching_steps": 4}, federation, data, alone)
        changed = [name for name in before if before[name].loss != after[name].loss]
        assert changed == ["pixels"]


@pytest.mark.parametrize("name", ["adaptive", "dlg"])
def test_too_few_guesses_cannot_clear_a_client(tmp_path, name):
    settings = {"name": name, "steps": 2, "max_guesses": 2} | (
        {"prior_steps": 0} if name == "adaptive" else {}
    )
    _, results = attack(settings, build_image_data(tmp_path, (2, 3)), model={})
    assert [not result.limitations for result in results] == [True, False]


def test_too_few_entries_cannot_clear_a_client_and_lead_to_the_baseline(tmp_path):
    data, settings = (
        build_image_data(tmp_path, (4,)),
        {"name": "adaptive", "prior_steps": 0, "steps": 40},
    )
    gain, (result,) = attack(settings, data, [{"name": "pruning", "ratio": 0.99}], model={})
    assert gain > -1
    assert result.limitations
