"""The attribute job: replay victims and shadow clients from saved states, and score an attack."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from fedmm_audit.attacks.inference.attributes import draw_shadows, predict_attributes
from fedmm_audit.attacks.inference.inputs import (
    ProbeObservation,
    ShadowClients,
    UnusableUploadError,
)
from fedmm_audit.config.attack_interface import AttributeAttack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.attributes import LABEL_MIX, binarize_attributes, compute_majority_value
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.aggregators import PlainSum
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.federation.state import State
from fedmm_audit.limitations import Cause, encode_limitations, limit_if
from fedmm_audit.protocols import ProgressCallback, Upload
from fedmm_audit.runner.assemble import assemble, build_initial_model
from fedmm_audit.runner.plan import ATTACKERS_SEED, make_job, state_file
from fedmm_audit.scoring.samples import score_attribute, score_label_counts
from fedmm_audit.streams import derive_rng
from fedmm_audit.tasks.classification import Classification
from fedmm_audit.tasks.factory import build_task

_CLIENT_BATCH_SIZE = 16


@make_job
def run_attack(
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    attack: AttributeAttack,
    rounds: list[int],
    training_directory: Path,
) -> dict:
    """The attack's predictions are averaged over `rounds`."""
    order = derive_rng(0, "attribute victims").permutation(len(data.clients))
    victims = np.sort(order[: attack.max_victims]).tolist()
    victim_rows = [data.clients[victim] for victim in victims]
    columns, targets = binarize_attributes(data), data.schema.targets(data.open().labels)
    model, sources = build_initial_model(setup, data, seed), list(data.aux_clients)
    sizes = np.array([len(rows) for rows in victim_rows])
    victim_shares = np.array([targets[rows].mean(0) for rows in victim_rows])
    predictions, baselines = defaultdict(list), defaultdict(list)
    with assemble(setup, data, seed) as (federation, schedule):
        for completed_count, round_number in enumerate(rounds):
            report_progress(completed_count / len(rounds))
            if not (state_path := training_directory / state_file(round_number)).exists():
                continue
            state = State.load(state_path, round_number)
            rng = derive_rng(seed, "attribute", round_number)
            shadow_rows, origins = draw_shadows(
                sources, _get_subjects(data, sources), targets.argmax(1), sizes, attack.shadows, rng
            )
            attributes = {
                name: np.array([compute_majority_value(column, rows) for rows in shadow_rows])
                for name, column in columns.items()
            }
            shares = np.array([targets[rows].mean(0) for rows in shadow_rows])
            shadows = ShadowClients(model, origins, shares, attributes)
            observation = _observe(
                federation, state, victims, shadow_rows, schedule.cohort_size, rng
            )
            with suppress(UnusableUploadError):
                output = attack.run_attack(observation, shadows, rng)
                for name in (LABEL_MIX, *columns):
                    shape = victim_shares.shape if name == LABEL_MIX else sizes.shape
                    predictions[name].append(attack.check_shape(name, output.get(name), shape))
                # The baseline is given each client's true labels, and no update.
                for name, scores in predict_attributes(shadows, [shares], [victim_shares]).items():
                    baselines[name].append(scores)
    if not predictions:
        return {"samples": []}
    means = {name: np.mean(values, 0) for name, values in predictions.items()}
    is_finite = all(np.isfinite(values).all() for values in means.values())
    limitations = (
        limit_if(federation.hides_updates, Cause.SINGLE_AGGREGATE)
        + limit_if(setup.train.sharing == "head", Cause.LOCAL_PARAMETERS)
        + limit_if(not is_finite, Cause.ATTACK_DIVERGED)
        + attack.check_defense_model(bool(setup.defense))
    )
    shared = {"seed": seed, "finite": is_finite, "probe": True} | encode_limitations(limitations)
    task = build_task(data.schema)
    assert isinstance(task, Classification)
    samples, multi_label, frequencies = [], data.schema.multi_label, targets[data.aux].mean(0)
    for victim, rows, shares in zip(victims, victim_rows, means[LABEL_MIX], strict=True):
        counts = task.count_labels(np.nan_to_num(shares).clip(max=1), len(rows))
        row = score_label_counts(counts, targets[rows], frequencies, multi_label)
        samples.append(shared | {"victim": victim, "modality": LABEL_MIX} | row)
    subjects = _get_subjects(data, victim_rows)
    for name, column in columns.items():
        scores, baseline = np.nan_to_num(means[name]), np.mean(baselines[name], 0)
        scored = score_attribute(scores, baseline, column, victim_rows, subjects)
        samples += [shared | {"modality": name} | row for row in scored]
    return {"samples": samples}


def _get_subjects(data: Dataset, clients: list[np.ndarray]) -> np.ndarray:
    """Return each client's most frequent subject, or the client index without subjects."""
    if (subjects := data.subjects) is None:
        return np.arange(len(clients))
    return np.array([np.bincount(subjects[rows]).argmax() for rows in clients])


def _observe(
    federation: Federation,
    state: State,
    victims: list[int],
    shadow_rows: list[np.ndarray],
    cohort_size: int,
    rng: np.random.Generator,
) -> ProbeObservation:
    shadow_federation = replace(
        federation,
        clients=tuple(shadow_rows),
        pipeline=replace(federation.pipeline, aggregator=PlainSum()),
        seed=ATTACKERS_SEED + federation.seed,
        sums_only=False,
        poisoners=None,
    )
    shadow_state = State(
        state.weights, torch.zeros(len(shadow_rows), dtype=torch.int64), state.round
    )
    if federation.settings.optimizer == "fedgen":
        shadow_state = replace(shadow_state, server=state.server)
    shadow_clients = list(range(len(shadow_rows)))
    shadow_uploads = _replay_clients(
        shadow_federation, shadow_state, shadow_clients, cohort_size, rng
    )
    uploads = _replay_clients(federation, state, victims, cohort_size, rng)
    return ProbeObservation(state.weights, tuple(victims), uploads, shadow_uploads)


def _replay_clients(
    federation: Federation,
    state: State,
    clients: list[int],
    cohort_size: int,
    rng: np.random.Generator,
) -> Iterator[Upload]:
    """Cohorts are drawn at once, and trained as the uploads are read."""
    size = cohort_size if federation.hides_updates else _CLIENT_BATCH_SIZE
    cohorts = [
        list(batch) for batch in batched(rng.permutation(clients).tolist(), size, strict=False)
    ]
    for cohort in cohorts if federation.hides_updates else ():
        others = np.setdiff1d(np.arange(len(federation.clients)), cohort)
        cohort += rng.permutation(others)[: size - len(cohort)].tolist()

    def iter_uploads() -> Iterator[Upload]:
        missing = set(clients)
        for cohort in cohorts:
            for upload in federation.run_round(state, Cohort(tuple(cohort))).observation.uploads:
                if upload.update.isfinite().all():
                    missing -= set(upload.clients)
                    yield upload
        if missing:
            raise UnusableUploadError

    return iter_uploads()
