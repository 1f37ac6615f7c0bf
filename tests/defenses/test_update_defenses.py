import numpy as np
import pytest
import torch
from scipy import stats

from fedmm_audit.defenses.clipping import Clipping
from fedmm_audit.defenses.noise import Gaussian, Laplace
from fedmm_audit.defenses.pruning import Pruning
from fedmm_audit.defenses.quantization import Quantization, Sign
from fedmm_audit.layout import Layout
from fedmm_audit.protocols import Context, Evidence, Upload, encoded_bytes

LAYOUT = Layout({"large": (40, 50), "small": (10,), "twin": (40, 50)})


def context(seed=0, number=1):
    return Context(LAYOUT, number, 0, np.random.default_rng(seed))


def make_random_update(seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=LAYOUT.size)).float()


def explain_update(defense, sent, number=1):
    evidence = Evidence(sent, sent, sent, torch.zeros_like(sent))
    return defense.explain(evidence, Upload(sent, (0,), (1,), (1.0,)), context(number=number))


@pytest.mark.parametrize("ratio", [0, 0.2, 0.7, 0.9, 0.99])
@pytest.mark.parametrize("scope", ["tensor", "global"])
def test_pruning_keeps_the_largest_entries(ratio, scope):
    update, expected = make_random_update(), []
    for part in update.split(LAYOUT.sizes if scope == "tensor" else LAYOUT.size):
        smallest = part.abs().argsort()[: int(round(ratio * len(part), 6))]
        expected.append(part.index_fill(0, smallest, 0))
    actual = Pruning(ratio=ratio, scope=scope).client_update(update, context())
    assert torch.equal(actual, torch.cat(expected))


def test_ties_do_not_defeat_pruning():
    assert Pruning(ratio=0.9).client_update(torch.ones(LAYOUT.size), context()).sum() == 401


def test_error_feedback_loses_nothing():
    defense, client_context = Pruning(error_feedback=True), context()
    updates = [make_random_update(seed) for seed in range(4)]
    sent = sum(defense.client_update(update, client_context) for update in updates)
    torch.testing.assert_close(sent + client_context.state["residual"], sum(updates))
    assert not explain_update(defense, sent).limitations
    assert explain_update(defense, sent, number=2).limitations


@pytest.mark.parametrize("defense", [Pruning(), Pruning(scope="global"), Sign()], ids=str)
def test_the_explained_bounds_hold_the_update(defense):
    update = make_random_update()
    evidence = explain_update(defense, defense.client_update(update, context()))
    assert ((evidence.low <= update) & (update <= evidence.high)).all()
    assert ((evidence.low > 0) | (evidence.high < 0) | (evidence.low == 0)).any()


@pytest.mark.parametrize(
    ("kind", "law"), [(Gaussian, stats.norm()), (Laplace, stats.laplace(scale=0.5**0.5))]
)
def test_noise_follows_its_law_in_each_tensor_alone(kind, law):
    defense, zeros = kind(deviation=0.3), torch.zeros(LAYOUT.size)
    noise = torch.stack([defense.client_update(zeros, context(seed)) for seed in range(25)]) / 0.3
    assert stats.kstest(noise.flatten(), law.cdf).pvalue > 0.01
    tensors = LAYOUT.split(noise)
    assert abs(stats.pearsonr(tensors["large"].flatten(), tensors["twin"].flatten())[0]) < 0.015
    torch.testing.assert_close(explain_update(defense, zeros).deviation, zeros + 0.3)


def test_clipping_shortens_only_long_updates():
    update, clip = make_random_update(), Clipping(clip=2).client_update
    torch.testing.assert_close(clip(update, context()), 2 * update / update.norm())
    assert torch.equal(clip(update / 100, context()), update / 100)
    assert torch.equal(clip(0 * update, context()), 0 * update)


def test_quantization_is_unbiased_and_fits_its_bits():
    update, defense = make_random_update(), Quantization(bits=3)
    sent = torch.stack([defense.client_update(update, context(seed)) for seed in range(400)])
    assert len(LAYOUT.split(sent)["large"].unique()) == 7
    assert (sent.mean(0) - update).abs().max() < 0.15
    spread = explain_update(defense, sent[0]).deviation.mean()
    assert spread == pytest.approx(float((sent - update).std()), rel=0.1)
    assert defense.upload_bytes(sent[0], context()) <= LAYOUT.size * 3 / 8 + 13


@pytest.mark.parametrize("defense", [Pruning(), Quantization(), Sign(), Clipping()], ids=str)
def test_a_zero_update_stays_zero(defense):
    assert not defense.client_update(torch.zeros(LAYOUT.size), context()).any()


def test_signs_cost_one_bit_each():
    update = make_random_update()
    sent = Sign().client_update(update, context())
    torch.testing.assert_close(sent[:2000], update[:2000].sign() * update[:2000].abs().mean())
    assert Sign().upload_bytes(sent, context()) == 502 + 3 * 4


@pytest.mark.parametrize(
    ("nonzero", "size"), [(8000, 32_000), (800, 3200 + 1000), (80, 80 * 8), (0, 0)]
)
def test_sparse_uploads_pay_for_their_positions(nonzero, size):
    assert encoded_bytes((torch.arange(8000) < nonzero).float(), bits=32) == size
