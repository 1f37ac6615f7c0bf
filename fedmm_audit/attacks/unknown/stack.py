"""A stack of defenses in which each can explain itself."""

from dataclasses import replace
from functools import cache, partial
from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.unknown.learned import Learned, SelfDescribed, check_additive_noise
from fedmm_audit.attacks.unknown.noise_removal import estimate_shared_noise
from fedmm_audit.attacks.unknown.oracle import Oracle
from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.plugins import is_plugin
from fedmm_audit.federation.local import Minibatches, count_steps, train_locally
from fedmm_audit.protocols import Assignment, Context, Observation, Upload
from fedmm_audit.streams import derive_rng

_EXAMPLES = 6


def with_learned_defenses(
    knowledge: AttackerKnowledge, observation: Observation
) -> AttackerKnowledge:
    def build_oracle(defense: Defense, context: Context) -> Oracle:
        fresh = type(defense)(**defense.plain())
        where = context.layout, context.round, context.client
        return Oracle(fresh, *where, knowledge.train, observation.weights)

    def compute_examples(position: int) -> Tensor:
        """Updates of auxiliary records, as they reach the defense at `position`."""
        updates = _auxiliary_updates(knowledge, observation)
        context = Context(knowledge.model.layout, observation.round, 0, derive_rng(0, "examples"))
        for earlier in knowledge.defenses[:position]:
            updates = torch.stack(
                [build_oracle(earlier, context)(u, n) for n, u in enumerate(updates)]
            )
        return updates

    def describes_training(defense: Defense, upload: Upload) -> bool:
        one_step = count_steps(max(upload.sizes), knowledge.train) == 1
        is_linear = one_step and not knowledge.train.uses_adam
        return defense.training_hooks() <= ({"client_gradient"} if is_linear else set())

    def find_shared_noise(position: int) -> Tensor | None:
        is_last = position == len(knowledge.defenses) - 1
        return estimate_shared_noise([u.update for u in observation.uploads]) if is_last else None

    def make_explainer(position: int, defense: Defense) -> Defense:
        if "explain" not in defense.hooks():
            return Learned(
                name=defense.name,
                oracle_for=partial(build_oracle, defense),
                examples=cache(partial(compute_examples, position)),
                describes_training=partial(describes_training, defense),
                shared_noise=cache(partial(find_shared_noise, position)),
            )
        if not is_plugin(defense.name):
            return defense
        context = Context(knowledge.model.layout, observation.round, 0, derive_rng(0, "examples"))
        check = cache(
            lambda: check_additive_noise(build_oracle(defense, context), compute_examples(position))
        )
        return SelfDescribed(name=defense.name, defense=defense, check_noise=check)

    return replace(
        knowledge, defenses=tuple(starmap(make_explainer, enumerate(knowledge.defenses)))
    )


def list_unseeded_defenses(knowledge: AttackerKnowledge) -> list[str]:
    """Those whose noise was seen not to repeat given their context."""
    return [
        defense.name
        for defense in knowledge.defenses
        if isinstance(defense, Learned)
        and any(profile.noise and not profile.noise.is_repeatable for profile in defense.profiles)
    ]


def _auxiliary_updates(knowledge: AttackerKnowledge, observation: Observation) -> Tensor:
    """Of synthetic clients as large as the typical sender, in one step."""
    sizes = [size for upload in observation.uploads for size in upload.sizes]
    size = min(int(np.median(sizes)), knowledge.train.batch_size)
    rng = derive_rng(0, "auxiliary updates")
    work = [Assignment([rng.choice(len(knowledge.aux), size)], rng) for _ in range(_EXAMPLES)]
    gradient = partial(Minibatches(knowledge.model, knowledge.aux, knowledge.train).gradient, work)
    steps, count = [1] * _EXAMPLES, knowledge.model.layout.parameter_count
    return train_locally(observation.weights, steps, gradient, knowledge.train, None, count)
