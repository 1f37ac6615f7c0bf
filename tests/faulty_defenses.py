"""Noise defenses with bugs that people make, and sound ones to compare them with."""

import random
import secrets

import numpy as np
import torch
from torch.nn.functional import interpolate

from fedmm_audit import Defense

DEVIATION = 0.05


def draw_noise(shape, context):
    return DEVIATION * torch.randn(shape, generator=context.generator)


def add_noise(update, context, factor=1.0):
    return update + factor * draw_noise(update.shape, context)


def map_tensors(function):
    """A defense from a function of each tensor's name, its values and the context."""

    def apply_to_tensors(update, context):
        tensors = context.layout.split(update).items()
        return torch.cat([function(name, values, context).flatten() for name, values in tensors])

    return apply_to_tensors


def add_noise_if(condition):
    return lambda update, context: add_noise(update, context, float(condition(context)))


def is_input_layer(name):
    return "embedding" in name or "image.entry" in name


def add_noise_to_first_half(update, context):
    first, second = update.chunk(2)
    return torch.cat([add_noise(first, context), second])


def add_noise_to_used_rows(name, values, context):
    norms = values.reshape(len(values), -1).norm(dim=1).view(-1, *[1] * (values.dim() - 1))
    return values + draw_noise(values.shape, context) * (norms > 0.01 * norms.max())


def add_noise_until_budget_ends(update, context):
    is_first_upload = "spent" not in context.state
    context.state["spent"] = torch.ones(1)
    return add_noise(update, context, float(is_first_upload))


def add_low_rank_noise(name, values, context):
    rows, columns = len(values), values[0].numel()
    noise = draw_noise((rows, 2), context) @ draw_noise((2, columns), context) / DEVIATION
    return values + noise.view_as(values)


def add_upsampled_noise(update, context):
    coarse = draw_noise((1, 1, len(update) // 4), context)
    return update + interpolate(coarse, len(update), mode="linear").flatten()


def add_noise_from_seed(update, seed):
    return update + DEVIATION * torch.randn(update.shape, generator=torch.manual_seed(seed))


def add_noise_kept_in_state(update, context):
    return update + context.state.setdefault("noise", draw_noise(update.shape, context))


def add_noise_reseeded_by_tensor(update, context):
    seed = int(context.randomness.integers(2**32))
    return map_tensors(lambda _, values, __: add_noise_from_seed(values, seed))(update, context)


TENSOR_BUGS = {
    "convolutions_only": map_tensors(lambda _, v, c: add_noise(v, c, float(v.dim() == 4))),
    "input_layers_only": map_tensors(lambda n, v, c: add_noise(v, c, float(is_input_layer(n)))),
    "input_layers_withheld": map_tensors(lambda n, v, _: v * (not is_input_layer(n))),
    "first_half_only": add_noise_to_first_half,
    "used_rows_only": map_tensors(add_noise_to_used_rows),
}
SCHEDULE_BUGS = {
    "halved_each_round": lambda u, c: add_noise(u, c, 0.5 ** (c.round - 1)),
    "odd_rounds_only": add_noise_if(lambda context: context.round % 2),
    "one_round_skipped": add_noise_if(lambda context: context.round != 7),
    "one_client_in_hundred_skipped": add_noise_if(lambda context: context.client % 100 != 42),
    "stops_when_budget_ends": add_noise_until_budget_ends,
    "skipped_at_random": add_noise_if(lambda _: random.random() > 0.03),
    "disguised_when_skipped": lambda u, c: add_noise(u, c, float(c.round != 5)).flip(0),
}
NOISE_BUGS = {
    "two_valued": lambda u, c: u + DEVIATION * draw_noise(u.shape, c).sign(),
    "rounded_after_warm_up": lambda u, c: (
        u + draw_noise(u.shape, c).round(decimals=1 if c.round > 3 else 12)
    ),
    "drawn_in_bfloat16": lambda u, c: u + draw_noise(u.shape, c).bfloat16(),
    "dropped_out": lambda u, c: u + draw_noise(u.shape, c) * (draw_noise(u.shape, c) > 0),
    "multiplicative": lambda u, c: u * (1 + draw_noise(u.shape, c) / DEVIATION),
    "broadcast_over_rows": map_tensors(lambda _, v, c: v + draw_noise(v.shape[1:], c)),
    "low_rank": map_tensors(add_low_rank_noise),
    "tiled": lambda u, c: u + draw_noise(1000, c).repeat(len(u) // 1000 + 1)[: len(u)],
    "upsampled": add_upsampled_noise,
    "seeded_by_round": lambda u, c: add_noise_from_seed(u, c.round),
    "short_seed": lambda u, c: add_noise_from_seed(u, int(c.randomness.integers(2**16))),
    "reseeded_by_tensor": add_noise_reseeded_by_tensor,
    "kept_in_state": add_noise_kept_in_state,
    "divided_by_size": lambda u, c: add_noise(u, c, 1 / len(u) ** 0.5),
}
BUGS = TENSOR_BUGS | SCHEDULE_BUGS | NOISE_BUGS
SOUND = {
    "gaussian": add_noise,
    "norm_scaled": lambda u, c: add_noise(u, c, 0.1 * u.norm() / DEVIATION),
    "laplace": lambda u, c: u + torch.tensor(c.randomness.laplace(0, DEVIATION, len(u))),
    "global_generator": lambda u, _: u + DEVIATION * torch.randn_like(u),
    "system_randomness": lambda u, _: (
        u + torch.tensor(np.random.default_rng(secrets.randbits(128)).normal(0, DEVIATION, len(u)))
    ),
}


class Noise(Defense):
    kind: str

    def client_update(self, update, context):
        return (BUGS | SOUND)[self.kind](update, context)


class CachedNoise(Defense):
    """Draws its noise once, to save time."""

    _noise = None

    def client_update(self, update, context):
        if self._noise is None:
            self._noise = draw_noise(update.shape, context)
        return update + self._noise


class LateGradientNoise(Defense):
    """Its comparison is the wrong way round, so it stops after the warm-up."""

    def client_gradient(self, gradient, context):
        return add_noise(gradient, context, 20.0 * (context.round < 3))
