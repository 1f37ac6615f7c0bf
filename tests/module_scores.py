"""What `adaptive` scores on one-record clients of a model with one modality."""

from dataclasses import replace

import numpy as np

import toy
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.scoring import similarity
from toy_attacks import reconstruct

BUILT_IN = {name: ModelSettings.model_fields[name].default for name in toy.SMALL}


def select_victims(data, count):
    """`data` with a client for each of `count` training records."""
    rows = np.random.default_rng(0).permutation(np.concatenate(data.clients))
    (lengths,) = data.open().lengths.values()
    return replace(data, clients=tuple(rows[lengths[rows] > 0][:count, None]))


def build_federation(data, architecture=None):
    model = {"architecture": architecture} if architecture else BUILT_IN
    return toy.federation(data, model=model)[0]


def score_adaptive(federation, data, weights=None, **settings):
    """Each victim's PSNR, SNR or ROUGE-L. Clients train from `weights`, with dropout."""
    state = federation.initial_state()
    state = state if weights is None else replace(state, weights=weights)
    observation = federation.run_round(state, Cohort(tuple(range(len(data.clients))))).observation
    attack = {"name": "adaptive", "prior_steps": 0} | settings
    (modality,) = data.schema.modalities
    scores = []
    for rows, guesses in zip(
        data.clients, reconstruct(attack, federation, data, observation), strict=True
    ):
        values, lengths = data.open().take(rows).present(modality.name)
        guess = guesses[modality.name]
        if modality.form == "tokens":
            score = similarity.rouge_l([values[0, : lengths[0]]], guess.texts)
        elif modality.form == "pixels":
            score = similarity.psnr(values, guess.values)
        else:
            score = similarity.snr(values, guess.values, lengths if modality.has_steps else None)
        scores.append(score.max() if score.size else 0.0)
    return np.array(scores)
