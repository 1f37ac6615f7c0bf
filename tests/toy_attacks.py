"""Running an attack on a small federation."""

import numpy as np
import torch

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.config.parts import resolve_attacks
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.runner.attack_job import sample_auxiliary_records


def ignore_progress(share):
    pass


def reconstruct(settings, federation, data, observation):
    attack, aux = resolve_attacks(settings)[0], sample_auxiliary_records(data)
    torch.manual_seed(0)
    pipeline, priors = federation.pipeline, attack.fit_priors(data.schema, aux, ignore_progress)
    knowledge = AttackerKnowledge(
        federation.model, federation.settings, pipeline.defenses, aux, pipeline.fixed_steps, priors
    )
    return attack.run_attack(observation, knowledge, np.random.default_rng(0))


def first_round(federation):
    everyone = Cohort(tuple(range(len(federation.clients))))
    return federation.run_round(federation.initial_state(), everyone).observation
