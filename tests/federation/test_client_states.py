import gc

import pytest
import torch

import toy
from fedmm_audit.federation import client_states
from fedmm_audit.federation.client_states import ClientStates
from fedmm_audit.federation.state import State

STATEFUL = [{"name": "pruning", "ratio": 0.8, "error_feedback": True}]


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(client_states, "MAX_BYTES_IN_MEMORY", 100)


def test_training_from_disk_equals_training_from_memory(tmp_path, request):
    federation, schedule = toy.federation(toy.dataset(tmp_path), STATEFUL, optimizer="scaffold")
    in_memory = toy.train(federation, schedule)
    request.getfixturevalue("little_memory")
    on_disk = toy.train(federation, schedule)
    assert in_memory[-1].state.clients.spool is None
    assert on_disk[-1].state.clients.bytes_in_memory == 0
    assert torch.equal(on_disk[-1].state.weights, in_memory[-1].state.weights)

    on_disk[1].state.save(tmp_path / "state")
    assert len(list(tmp_path.glob("state.clients-*"))) == 8
    replayed = federation.run_round(State.load(tmp_path / "state", 3), schedule.cohort(3))
    assert torch.equal(replayed.state.weights, in_memory[-1].state.weights)


def test_earlier_states_stay_whole_and_dropped_ones_free_their_offset(little_memory):
    def make_state(value):
        return {(0, "part"): {"x": torch.full((50,), float(value))}}

    first = latest = ClientStates() | make_state(0)
    one_entry = first.spool.end
    for value in range(1, 20):
        latest |= make_state(value)
        gc.collect(0)
    assert first[0, "part"]["x"].eq(0).all()
    assert latest[0, "part"]["x"].eq(19).all()
    assert latest.spool.end == 3 * one_entry


def test_a_client_can_forget_what_it_kept():
    states = ClientStates() | {(0, "part"): {"x": torch.ones(3)}, (1, "part"): {}}
    assert list(states) == [(0, "part")]
    emptied = states | {(0, "part"): {}}
    assert emptied[0, "part"] == {}
    assert emptied.bytes_in_memory == 0
