import itertools

import numpy as np
import pytest
from scipy.stats import chisquare

from fedmm_audit.errors import InputError
from fedmm_audit.secure_sum import FixedPoint, Stage, make_plan, masked_sum, shamir
from fedmm_audit.secure_sum.client import Client
from fedmm_audit.secure_sum.graph import Ring
from fedmm_audit.secure_sum.masks import Mask, apply_masks
from fedmm_audit.secure_sum.messages import UnmaskRequest
from fedmm_audit.secure_sum.rounds import ProtocolAbort
from fedmm_audit.secure_sum.server import Server

STAGES = [*([stage] for stage in Stage), list(Stage)]
STAGE_NAMES = [*(stage.name for stage in Stage), "MIXED"]


def make_encoded_vectors(clients, size=50):
    updates = np.random.default_rng(0).normal(size=(clients, size))
    return FixedPoint(8.0, clients).encode(updates)[0]


def draw_dropouts(count, clients, stages):
    dropped_clients = np.random.default_rng(1).permutation(clients)[:count].tolist()
    return dict(zip(dropped_clients, itertools.cycle(stages)))


def assert_exact(outcome, vectors, dropouts):
    rows = [c for c in range(len(vectors)) if dropouts.get(c, Stage.UNMASKING) == Stage.UNMASKING]
    assert outcome.abort_reason is None
    assert outcome.contributors == tuple(rows)
    np.testing.assert_array_equal(outcome.total, vectors[rows].sum(axis=0, dtype=np.uint32))


def assert_uniform(words):
    for lane in words.view(np.uint8).reshape(-1, 4).T:
        assert chisquare(np.bincount(lane, minlength=256)).pvalue > 1e-9


def run_until_masking(clients, threshold, neighbours=None):
    ring = Ring(make_plan(clients, threshold, neighbours))
    server, cohort = Server(ring), [Client(c, ring) for c in range(clients)]
    peers = server.route_keys({c: cohort[c].get_public_keys() for c in range(clients)})
    received_shares = server.route_shares({c: cohort[c].share_secrets(peers[c]) for c in peers})
    return ring, cohort, received_shares


@pytest.mark.parametrize("stages", STAGES, ids=STAGE_NAMES)
def test_30_of_100_dropping_out_leave_the_exact_sum(stages):
    vectors, dropouts = make_encoded_vectors(100), draw_dropouts(30, 100, stages)
    assert_exact(masked_sum(vectors, 67, dropouts), vectors, dropouts)


@pytest.mark.parametrize("stages", STAGES, ids=STAGE_NAMES)
def test_below_the_threshold_no_share_is_revealed(stages):
    outcome = masked_sum(make_encoded_vectors(30), 20, draw_dropouts(11, 30, stages))
    assert (outcome.total, outcome.contributors, outcome.view.revealed) == (None, (), {})
    assert "threshold of 20" in outcome.abort_reason


@pytest.mark.parametrize("clients", [1, 2, 3])
def test_every_dropout_pattern_of_a_tiny_cohort(clients):
    vectors = make_encoded_vectors(clients)
    for dropout_stages in itertools.product([None, *Stage], repeat=clients):
        dropouts = {c: stage for c, stage in enumerate(dropout_stages) if stage is not None}
        for threshold in range(1, clients + 1):
            outcome = masked_sum(vectors, threshold, dropouts)
            if clients - len(dropouts) >= threshold:
                assert_exact(outcome, vectors, dropouts)
            else:
                assert (outcome.total, outcome.view.revealed) == (None, {})


def test_1000_clients_at_exactly_the_threshold():
    vectors, dropouts = make_encoded_vectors(1000, 5), draw_dropouts(333, 1000, list(Stage))
    assert_exact(masked_sum(vectors, 667, dropouts), vectors, dropouts)


def test_long_strided_vectors_are_summed_and_left_untouched():
    vectors, dropouts = np.asfortranarray(make_encoded_vectors(10, 70_001)), {3: Stage.VECTOR}
    assert_exact(masked_sum(vectors, 7, dropouts), vectors, dropouts)
    np.testing.assert_array_equal(vectors, make_encoded_vectors(10, 70_001))


def test_masked_vectors_are_uniform_and_new_each_round():
    zeros = np.zeros((10, 20_000), np.uint32)
    first, second = (masked_sum(zeros, 7).view.masked for _ in range(2))
    for client in range(10):
        assert_uniform(first[client])
        assert_uniform(first[client] - second[client])
    assert_uniform(sum(first.values()))  # the self-masks hide even the sum


def test_the_revealed_shares_unmask_no_single_vector():
    zeros = np.zeros((10, 20_000), np.uint32)
    view = masked_sum(zeros, 7, {0: Stage.VECTOR, 1: Stage.SHARES, 2: Stage.UNMASKING}).view
    responses = view.revealed
    assert {owner for response in responses.values() for owner in response.mask_keys} == {0}
    assert {owner for response in responses.values() for owner in response.seeds} == set(
        range(2, 10)
    )
    for owner, vector in view.masked.items():
        shares = {
            c: response.seeds[owner] for c, response in responses.items() if owner in response.seeds
        }
        seed = shamir.recover_secret(shares, make_plan(10, 7).shares_needed)
        apply_masks(vector[np.newaxis], [[Mask(seed, subtract=True)]])
        assert_uniform(vector)


def test_a_client_answers_one_unmasking_request_only():
    _, cohort, received_shares = run_until_masking(3, 2)
    cohort[0].derive_masks(received_shares[0])
    all_clients, without_last = np.ones(3, bool), np.array([True, True, False])
    assert set(cohort[0].reveal_shares(UnmaskRequest(all_clients, all_clients)).seeds) == {0, 1, 2}
    with pytest.raises(ProtocolAbort, match="twice"):
        cohort[0].reveal_shares(UnmaskRequest(without_last, without_last))


def test_clients_reject_to_unmask_a_split_graph():
    ring, cohort, received_shares = run_until_masking(10, 7, neighbours=2)
    contributed = ~np.isin(ring.positions, [0, 5])
    for c in np.flatnonzero(contributed):
        cohort[c].derive_masks(received_shares[c])
        with pytest.raises(ProtocolAbort, match="partial sums"):
            cohort[c].reveal_shares(UnmaskRequest(contributed, contributed))


def test_too_sparse_a_graph_aborts_and_gives_no_wrong_sum():
    outcome = masked_sum(
        make_encoded_vectors(10), 2, draw_dropouts(8, 10, [Stage.UNMASKING]), neighbours=2
    )
    assert outcome.total is None
    assert "neighbours" in outcome.abort_reason


def test_shares_open_only_for_their_recipient():
    _, cohort, received_shares = run_until_masking(3, 2)
    with pytest.raises(ProtocolAbort, match="altered"):
        cohort[0].derive_masks({2: received_shares[1][2]})


def test_costs_count_every_message():
    outcome = masked_sum(make_encoded_vectors(30, 1000), 20)
    keys, ciphertexts = 64, 14 * (4 + 2 * 33 + 16)
    assert outcome.upload_bytes == keys + ciphertexts + 4 * 1000 + 4 + 15 * (4 + 33)
    assert outcome.download_bytes == 4 * 30 + 14 * (4 + keys) + ciphertexts + 2 * 30
    assert min(outcome.client_seconds, outcome.server_seconds) > 0


@pytest.mark.parametrize(
    ("vectors", "threshold", "dropouts", "message"),
    [
        (np.zeros((3, 2)), 2, {}, "float64"),
        (np.zeros(3, np.uint32), 2, {}, "matrix"),
        (make_encoded_vectors(3), 0, {}, "threshold"),
        (make_encoded_vectors(3), 4, {}, "threshold"),
        (make_encoded_vectors(3), 1.5, {}, "threshold"),
        (make_encoded_vectors(3), 2, {3: Stage.KEYS}, "dropout"),
        (make_encoded_vectors(3), 2, {0: "keys"}, "dropout"),
    ],
)
def test_bad_arguments_are_named(vectors, threshold, dropouts, message):
    with pytest.raises(InputError, match=message):
        masked_sum(vectors, threshold, dropouts)
