"""Refuses a module that cannot train on the smallest batch that a client will have."""

from collections.abc import Collection
from traceback import walk_tb

import numpy as np
import torch

from fedmm_audit.errors import InputError
from fedmm_audit.federation.local import shuffled_batches
from fedmm_audit.federation.round import Federation
from fedmm_audit.tracing.functional import Mode
from fedmm_audit.tracing.inputs import EXAMPLE_COUNT


def check_smallest_batch(federation: Federation, client_sizes: Collection[int]) -> None:
    train, function = federation.settings, federation.model.function
    rng = np.random.default_rng(0)
    batch_size, client_size = min(
        (min(map(len, shuffled_batches(np.arange(size), train, rng))), size)
        for size in client_sizes
    )
    if federation.pipeline.fixed_steps:
        batch_size = 1
        origin = "dp_sgd passes each record through the module alone"
    elif batch_size == client_size:
        origin = (
            f"a client, or a subset in victims.bands, has {client_size}. Raise "
            "data.partition.min_records, or attack larger victims.bands"
        )
    else:
        origin = (
            f"train.batch_size={train.batch_size} leaves that many of a client's {client_size} "
            "records for its last batch. Choose another train.batch_size"
        )
    if batch_size >= EXAMPLE_COUNT:  # The module has already run on so many.
        return
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            function({}, *function.generate_examples(count=batch_size), Mode.TRAIN)
    except Exception as error:
        callers = {id(frame.f_locals.get("self")) for frame, _ in walk_tb(error.__traceback__)}
        layers = [(n, x) for n, x in function.module.named_modules() if n and id(x) in callers]
        name, layer = layers[-1] if layers else ("forward", function.module)
        is_batch_norm = isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)
        remedy = " GroupNorm and LayerNorm work on any batch." * is_batch_norm
        raise InputError(
            f"{function.name} cannot train on a batch of size {batch_size}: {name!r} "
            f"({type(layer).__name__}) raises {error!r}. That size occurs because {origin}.{remedy}"
        ) from error
    finally:
        function.reset_state()
