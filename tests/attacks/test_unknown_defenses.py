from dataclasses import replace

import numpy as np
import pytest
import torch

import disguises
import faulty_defenses
import toy
from fedmm_audit import Defense
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.analytic import words_present
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.unknown.oracle import Oracle
from fedmm_audit.attacks.unknown.profiling import profile_noise
from fedmm_audit.attacks.unknown.stack import with_learned_defenses
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.defenses.noise import Gaussian, Laplace
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.layout import Layout
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.scoring.similarity import token_f1


class FlippedGradient(Defense):
    def client_gradient(self, gradient, context):
        return gradient * disguises.signs(gradient, disguises.key(0))


class Negative(Defense):
    def client_batch(self, inputs, targets, context):
        return inputs | {"vector": 1 - inputs["vector"]}, targets


class Remembering(Defense):
    def client_update(self, update, context):
        context.state["last"] = update
        return update


@pytest.fixture
def attack(tmp_path):
    """For the last of three victims: the least cosine of any tensor with the true gradient's, the
    words' F1, and the causes of its limitations."""
    data = toy.dataset(tmp_path, (1, 1, 1), toy.schema_of(["vector", "tokens"]), missing=0)

    def run(*stack, round_number=1, **train):
        stack = [
            {"name": "disguises:Disguise", "kind": s} if isinstance(s, str) else s for s in stack
        ]
        federation, _ = toy.federation(
            data, stack, {"hidden": 24, "embedding": 16, "fusion": "concat"}, **train
        )
        model, state = federation.model, replace(federation.initial_state(), round=round_number)
        observation = federation.run_round(state, Cohort((2, 0, 1))).observation
        knowledge = AttackerKnowledge(
            model, federation.settings, federation.pipeline.defenses, sample_auxiliary_records(data)
        )
        knowledge = with_learned_defenses(knowledge, observation)
        evidence = [
            ObservationModel(observation, knowledge).compute_gradient_bounds(upload)
            for upload in observation.uploads
        ][-1]
        truth = model.compute_gradients(
            observation.weights[None], gather_batch(data.schema, data.open(), [data.clients[1]])
        )
        cosines = [
            torch.cosine_similarity(tensor.flatten(), evidence.tensors[name].estimate.flatten(), 0)
            for name, tensor in model.layout.split(truth[0]).items()
            if tensor.any()
        ]
        words = words_present(evidence.tensors["encoder.tokens.embedding.weight"])
        return (
            float(min(cosines)),
            token_f1(data.open().values["tokens"][1], words),
            {limitation.cause for limitation in evidence.limitations},
        )

    return run


@pytest.mark.parametrize("kind", disguises.REVERSIBLE)
def test_reversible_disguises_are_undone(attack, kind):
    cosine, words, _ = attack(kind)
    assert cosine > 0.99
    assert words > 0.7


@pytest.mark.parametrize("kind", disguises.OBSCURE)
def test_a_disguise_that_is_not_undone_is_not_vouched_for(attack, kind):
    cosine, _, causes = attack(kind)
    assert cosine > 0.99 or causes


@pytest.mark.parametrize("kind", disguises.LOSSY)
@pytest.mark.parametrize("decay", [0, 1e-5])
def test_true_losses_are_accounted_for(attack, kind, decay):
    _, words, causes = attack(kind, weight_decay=decay)
    assert not causes
    assert words < 0.5 if kind in ("zeros", "clipped_noise") else words > 0.6


def test_a_disguise_after_a_built_in_defense_is_undone(attack):
    _, words, causes = attack({"name": "pruning", "ratio": 0.5}, "permutation")
    assert (words, causes) == (1, set())


def test_hooks_and_state_are_modelled_only_where_they_can_be(attack):
    def plug_in(defense_class):
        return {"name": f"{__name__}:{defense_class.__name__}"}

    cosine, _, causes = attack(plug_in(FlippedGradient))
    assert (cosine > 0.99, causes) == (True, set())
    assert attack(plug_in(Negative))[2] == {"training_hook"}
    results = [attack(plug_in(Remembering), round_number=number)[2] for number in (1, 2)]
    assert results == [set(), {"defense_state"}]


def make_noise(kind):
    return {"name": "faulty_defenses:Noise", "kind": kind}


@pytest.mark.parametrize("kind", faulty_defenses.SOUND)
@pytest.mark.parametrize("decay", [0, 1e-5])
def test_sound_noise_has_no_limitation(attack, kind, decay):
    _, words, causes = attack(make_noise(kind), weight_decay=decay)
    assert (words < 0.5, causes) == (True, set())


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("drawn_in_bfloat16", "noise_shape"),
        ("dropped_out", "noise_shape"),
        ("multiplicative", "noise_scale"),
        ("low_rank", "noise_rank"),
        ("tiled", "noise_rank"),
        ("upsampled", "noise_rank"),
        ("reseeded_by_tensor", "noise_rank"),
        ("short_seed", "noise_seed"),
    ],
)
def test_faulty_noise_is_named(attack, kind, cause):
    assert cause in attack(make_noise(kind))[2]


class EveryThirdEntry(Defense):
    def client_update(self, update, context):
        return faulty_defenses.add_noise(update, context, torch.arange(len(update)) % 3 == 0)


@pytest.mark.parametrize(
    "defense",
    [
        *map(make_noise, ("two_valued", "low_rank", "broadcast_over_rows", "seeded_by_round")),
        {"name": "faulty_defenses:CachedNoise"},
        {"name": f"{__name__}:EveryThirdEntry"},
    ],
    ids=str,
)
def test_removable_noise_is_removed(attack, defense):
    assert attack(defense)[1] > 0.8


class DescribedLattice(Defense):
    def client_update(self, update, context):
        return faulty_defenses.BUGS["two_valued"](update, context)

    def explain(self, evidence, upload, context):
        return evidence.noised(faulty_defenses.DEVIATION)


class UnseededDisguise(Defense):
    def client_update(self, update, context):
        return update.flip(0) + torch.tensor(np.random.default_rng().normal(0, 0.05, len(update)))


def test_a_defense_is_not_taken_at_its_word(attack):
    assert "noise_shape" in attack({"name": f"{__name__}:DescribedLattice"})[2]
    assert "defense_not_modelled" in attack({"name": f"{__name__}:UnseededDisguise"})[2]


@pytest.mark.parametrize("defense", [Gaussian(), Laplace()])
def test_built_in_noise_passes_the_same_tests(defense):
    layout = Layout({"table": (600, 32), "square": (64, 64), "filter": (8, 3, 5, 5), "bias": (8,)})
    updates = torch.randn(2, layout.size) / 1000
    oracle = Oracle(defense, layout, 1, 0, TrainSettings(), updates[0])
    assert profile_noise(oracle, updates).limitations == ()
