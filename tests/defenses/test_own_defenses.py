import sys

import pytest
import torch

import toy
from fedmm_audit import Defense, InputError, RunError
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.federation.state import State

SCRIPT = """
import os, sys
from safetensors.numpy import load_file, save_file
tensors = load_file(sys.argv[-2])
calls = tensors.pop("state.calls", 0 * tensors["head.output.bias"]) + 1
assert calls[0] == int(os.environ["FEDMM_ROUND"])
save_file({k: v / 2 for k, v in tensors.items()} | {"state.calls": calls}, sys.argv[-1])
"""


class Halving(Defense):
    where: str

    def client_batch(self, inputs, targets, context):
        return inputs, targets / (2 if self.where == "batch" else 1)

    def client_loss(self, losses, logits, targets, context):
        return losses.mean() / (2 if self.where == "loss" else 1)

    def client_gradient(self, gradient, context):
        context.state["steps"] = context.state.get("steps", torch.zeros(())) + 1
        return gradient / (2 if self.where == "gradient" else 1)


class Negated(Defense):
    def client_update(self, update, context):
        return -update

    def server_aggregate(self, update, context):
        context.state["rounds"] = torch.tensor(context.round)
        return -update


def train_final_weights(data, *stack, **train):
    settings = {"weight_decay": 0, "max_grad_norm": None, "rounds": 2} | train
    return toy.train(*toy.federation(data, stack, {"dropout": 0.1}, **settings))[-1].state


@pytest.mark.parametrize("where", ["batch", "loss", "gradient"])
def test_each_training_hook_acts_in_every_step(tmp_path, where):
    data = toy.dataset(tmp_path)
    state = train_final_weights(data, {"name": f"{__name__}:Halving", "where": where}, lr=0.1)
    torch.testing.assert_close(state.weights, train_final_weights(data, lr=0.05).weights)
    assert [int(state.clients[c, "defense0"]["steps"]) for c in range(4)] == [2, 2, 4, 6]


def test_the_server_can_undo_what_clients_did_and_keep_state(tmp_path):
    data = toy.dataset(tmp_path)
    state = train_final_weights(data, f"{__name__}:Negated")
    torch.testing.assert_close(state.weights, train_final_weights(data).weights)
    state.save(tmp_path / "state")
    assert State.load(tmp_path / "state", 3).clients[-1, "defense0"]["rounds"] == 2


def test_training_hooks_cannot_follow_another_defense():
    stack = ["dp_sgd", {"name": f"{__name__}:Halving", "where": "loss"}]
    with pytest.raises(InputError, match="acts in training"):
        load_scenario("smoke", {"variants": {"a": {"defense": stack}}})


def test_a_command_gets_named_tensors_and_its_state(tmp_path):
    data = toy.dataset(tmp_path, (2,))
    command = {"name": "command", "run": [sys.executable, "-c", SCRIPT]}
    torch.testing.assert_close(
        train_final_weights(data, command, lr=0.1).weights,
        train_final_weights(data, lr=0.05).weights,
    )


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("raise SystemExit('broken')", "exited with 1: broken"),
        ("pass", "wrote no safetensors"),
        ("import sys; open(sys.argv[-1], 'wb').write(bytes([2] + [0] * 7) + b'{}')", "must write"),
        ("import time; time.sleep(30)", "timed out"),
    ],
)
def test_a_command_that_fails_is_named(tmp_path, script, cause):
    command = {"name": "command", "run": [sys.executable, "-c", script]}
    with pytest.raises(RunError, match=cause):
        train_final_weights(
            toy.dataset(tmp_path, (2,)), command | ({"timeout": 0.2} if "sleep" in script else {})
        )


def test_a_missing_program_is_bad_input():
    with pytest.raises(InputError, match="was not found"):
        load_scenario("smoke", {"defense": {"name": "command", "run": "./absent --flag"}})
