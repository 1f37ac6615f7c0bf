"""The attacker's own copy of a defense, as a function of an update."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.layout import Layout
from fedmm_audit.protocols import Context
from fedmm_audit.streams import derive_rng


@dataclass
class Oracle:
    """It has the defense's code and fixed keys, and the victim's round and number. Its randomness
    is its own: calls with equal `draw` get the same."""

    defense: Defense
    layout: Layout
    round: int
    client: int
    train: TrainSettings
    weights: Tensor
    keeps_state: bool = False
    """Whether some call left anything in the client's state."""

    def __call__(self, update: Tensor, draw: int = 0) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            return self._apply_hooks(update, self._make_context(draw))

    def count_draws(self, update: Tensor, limit: int) -> int:
        """The 32-bit words that one call takes from its context and from torch's global generator.
        Counting stops at about `limit` for each."""
        with torch.random.fork_rng(devices=[]):
            context, fresh = self._make_context(0), self._make_context(0)
            self._apply_hooks(update, context)
            pairs = [(torch.default_generator, torch.Generator().manual_seed(0))]
            pairs += [(context.generator, fresh.generator)] if "generator" in vars(context) else []
            count = sum(
                _find_position(_draw_words(used, 2), _draw_words(unused, limit + 2))
                for used, unused in pairs
                # What follows a new seed is only as random as that seed.
                if used.initial_seed() == unused.initial_seed()
            )
        next_words = context.randomness.bit_generator.random_raw(2)
        all_words = derive_rng(0, "oracle").bit_generator.random_raw(limit + 2)
        return count + 2 * _find_position(next_words, all_words)

    def _make_context(self, draw: int) -> Context:
        torch.default_generator.manual_seed(draw)
        return Context(self.layout, self.round, self.client, derive_rng(draw, "oracle"))

    def _apply_hooks(self, update: Tensor, context: Context) -> Tensor:
        if "client_gradient" in self.defense.hooks():
            # As it acts on an update of one step.
            decay = self.train.weight_decay * self.weights
            gradient = self.defense.client_gradient(-update / self.train.lr - decay, context)
            update = -self.train.lr * (gradient + decay)
        sent = self.defense.client_update(update.clone(), context)
        self.keeps_state |= bool(context.state)
        return sent.float().nan_to_num()


def _draw_words(generator: torch.Generator, count: int) -> np.ndarray:
    return torch.empty(count, dtype=torch.int32).random_(generator=generator).numpy()


def _find_position(pair: np.ndarray, sequence: np.ndarray) -> int:
    """The length of `sequence` if the two values do not follow each other in it."""
    matches = np.flatnonzero((sequence[:-1] == pair[0]) & (sequence[1:] == pair[1]))
    return int(matches[0]) if len(matches) else len(sequence)
