"""Bugs planted in the real defenses, a correct Laplace defense, and an audit to try them on."""

import json
from dataclasses import replace

import torch

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.defenses import dp_fedavg, dp_sgd
from fedmm_audit.defenses.noise import Gaussian
from fedmm_audit.federation import round as federation_round
from fedmm_audit.runner import canary_job, train_job
from fedmm_audit.runner.plan import RESULT
from fedmm_audit.streams import derive_rng


class ClippedLaplace(Defense):
    """Spends `clip / scale` of pure ε in each round."""

    name: str = "planted:ClippedLaplace"
    clip: float = 0.05
    scale: float

    def client_update(self, update, context):
        noise = context.randomness.laplace(0, self.scale, len(update))
        length = float(update.abs().sum())
        return update * (self.clip / max(length, self.clip)) + torch.from_numpy(noise).float()


def no_clipping(patch):
    def unclipped(self, rows, streams, weights):
        return self.model.sum_clipped_gradients(weights, self.records, rows, streams, 1e30)

    patch.setattr(dp_sgd.PrivateTraining, "clipped_sums", unclipped)
    for module in (dp_sgd, dp_fedavg):
        patch.setattr(module, "clip_rows", lambda rows, limit: rows)


def noise_divided_by_batch_size(patch, batch_size=16):
    normal, draw = dp_sgd.standard_normal, Gaussian.sample_noise
    patch.setattr(dp_sgd, "standard_normal", lambda *given: normal(*given) / batch_size)
    patch.setattr(Gaussian, "sample_noise", lambda *given: draw(*given) / batch_size)


def same_noise_every_round(patch):
    def without_the_round(seed, purpose, round_number, *rest):
        return derive_rng(seed, purpose, *rest)

    patch.setattr(federation_round, "derive_rng", without_the_round)


def ledger_that_resets(patch):
    run_round = federation_round.Federation.run_round

    def forgetful(self, state, *rest):
        return run_round(self, replace(state, ledger=torch.zeros_like(state.ledger)), *rest)

    patch.setattr(federation_round.Federation, "run_round", forgetful)


BUGS = (no_clipping, noise_divided_by_batch_size, same_noise_every_round, ledger_that_resets)


def train(directory, setup, data):
    directory.mkdir()
    train_job.train(directory, lambda share: None, setup, data, 0, [])
    return directory


def audit(trained, setup, data, settings, seed=0):
    directory = trained / "audit"
    directory.mkdir(exist_ok=True)
    canary_job.run_attack(directory, lambda share: None, setup, data, seed, settings, trained)
    return json.loads((directory / RESULT).read_text())


def name_of(row):
    return row.get("assumes", row["metric"])


def violations(result):
    return {name_of(row) for row in result["rows"] if row["verdict"] == "violated"}


class Halved(Defense):
    """Uses NumPy, which takes only tensors on the CPU."""

    def client_gradient(self, gradient, context):
        return torch.from_numpy(gradient.numpy() / 2)
