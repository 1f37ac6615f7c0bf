"""Comparing a program of kernels with autograd, on records as ragged as it can take."""

import random
from dataclasses import replace

import numpy as np
import torch

from fedmm_audit.data.records import Records
from fedmm_audit.gradients.autograd import Autograd
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.gradients.program import KernelProgram
from fedmm_audit.tracing.functional import Mode
from fedmm_audit.tracing.inputs import shorten_examples
from fedmm_audit.tracing.verification import is_reproduced

_RECORD_COUNT = 5


def verify_program(program: KernelProgram, autograd: Autograd) -> KernelProgram | None:
    """The program with the least `min_length`s at which it agrees, or None if it never does."""
    full = [b.modality.shape[0] if b.modality.has_steps else 1 for b in program.branches]
    for min_lengths in ([0] * len(full), [1] * len(full), full):
        pairs = zip(program.branches, min_lengths, strict=True)
        branches = tuple(replace(branch, min_length=length) for branch, length in pairs)
        try:
            if _agrees_with_autograd(candidate := replace(program, branches=branches), autograd):
                return candidate
        except Exception:  # A wrong proposal has mismatched shapes, or the module needs padding.
            continue
    return None


def _agrees_with_autograd(program: KernelProgram, autograd: Autograd) -> bool:
    function, rows = autograd.function, np.arange(_RECORD_COUNT)
    values, lengths = function.generate_examples(1, _RECORD_COUNT)
    for index, branch in enumerate(program.branches):
        full = int(lengths[branch.modality.name][0])
        ragged = torch.tensor([full, 0, 1, full // 2, full - 1]).roll(index)
        ragged = ragged.clamp(min=branch.min_length)
        values, lengths = shorten_examples(values, lengths, branch.modality.name, ragged)
    arrays = [{name: tensor.numpy() for name, tensor in x.items()} for x in (values, lengths)]
    records = Records(arrays[0], arrays[1], function.task.generate_labels(_RECORD_COUNT))
    weights = function.perturb_weights()[None]

    batch = gather_batch(function.schema, records, [rows])
    masks = program.dropout.draw_masks([_RECORD_COUNT], [np.random.default_rng(0)])
    states = _get_random_states()
    expected = autograd.compute_gradients(
        weights, replace(batch, masks=masks, mode=Mode.TRAIN), False
    )
    if states != _get_random_states():
        return False
    rngs = [np.random.default_rng(0)]
    actual = program.compute_mean_gradients(weights, records, [rows], rngs, None)
    # Softmax leaves some biases a gradient of zero, so each tensor is compared on one scale too.
    floor = 1e-6 * float(expected.abs().max())
    for span in function.layout.slices.values():
        error = (actual[0, span] - expected[0, span]).norm()
        if not error <= 1e-3 * expected[0, span].norm() + floor:
            return False
    with torch.no_grad():
        logits = autograd.compute_logits(function.layout.split(weights[0]), batch.select_model(0))
    predicted = program.compute_logits(weights[0], records, rows)
    return floor > 0 and any(
        is_reproduced(logits, candidate) for candidate in (predicted, predicted.log_softmax(-1))
    )


def _get_random_states() -> tuple:
    numpy_state = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    states = (torch.get_rng_state().tolist(), numpy_state["key"].tolist(), numpy_state["pos"])
    return *states, random.getstate()
