"""FedMultimodal's three noise emulators. Each affects training clients only, with its own RNG."""

from dataclasses import replace

import numpy as np

from fedmm_audit.cache import compute_digest
from fedmm_audit.config.robustness import NoiseSettings
from fedmm_audit.data.records import Dataset, RecordOverrides
from fedmm_audit.errors import InputError
from fedmm_audit.streams import derive_rng


def apply_noise(data: Dataset, noise: NoiseSettings, seed: int) -> Dataset:
    if not (noise.missing_modality or noise.missing_label or noise.label_error):
        return data
    records = data.open()
    labels, lengths = records.labels.copy(), {k: np.array(v) for k, v in records.lengths.items()}
    labelled = np.ones(len(records), bool)
    for client, rows in enumerate(data.clients):
        for modality_index, modality_lengths in enumerate(lengths.values()):
            draws = derive_rng(seed, "missing modality", client, modality_index).random(len(rows))
            is_missing = (
                draws if noise.missing_per == "record" else draws[:1]
            ) < noise.missing_modality
            modality_lengths[rows] *= ~is_missing
        labelled[rows] = (
            derive_rng(seed, "missing label", client).random(len(rows)) >= noise.missing_label
        )
        if noise.label_error and len(data.schema.classes) > 1:
            rng = derive_rng(seed, "label error", client)
            matrix = draw_transition_matrix(len(data.schema.classes), noise, rng)
            labels[rows] = _corrupt_labels(labels[rows], matrix, rng)

    present = np.any(list(lengths.values()), axis=0)
    usable = labelled & present
    if data.schema.is_speech:
        # Clients keep their unlabelled clips, for MOCA.
        labels[~labelled], usable = 0, present
    clients = tuple(rows[usable[rows]] for rows in data.clients if usable[rows].any())
    if not any(labelled[rows].any() for rows in clients):
        raise InputError(
            f"noise.missing_modality={noise.missing_modality:g} and noise.missing_label="
            f"{noise.missing_label:g} leave no record to train on, with seed {seed}."
        )
    rows = np.concatenate(data.clients)
    present_before, present_after = (
        np.array([array[rows] > 0 for array in by_modality.values()])
        for by_modality in (records.lengths, lengths)
    )
    targets_before, targets_after = (
        data.schema.targets(array[rows]) for array in (records.labels, labels)
    )
    realised = {
        "missing_modality_rate": (
            noise.missing_modality,
            1 - present_after.sum() / present_before.sum(),
        ),
        "missing_label_rate": (noise.missing_label, 1 - labelled[rows].mean()),
        "label_error_rate": (
            noise.label_error,
            (targets_before > targets_after).sum() / max(1, targets_before.sum()),
        ),
    }
    return replace(
        data,
        clients=clients,
        edits=RecordOverrides(labels, lengths),
        realised={name: float(rate) for name, (requested, rate) in realised.items() if requested},
        digest=compute_digest(data.digest, noise.plain(), seed),
    )


def draw_transition_matrix(
    class_count: int, noise: NoiseSettings, rng: np.random.Generator
) -> np.ndarray:
    """Divide each row's error rate equally among its nonzero confusions, at least one."""
    is_allowed = ~np.eye(class_count, dtype=bool)
    order = np.where(is_allowed, rng.random((class_count, class_count)), np.inf)
    order[
        np.arange(class_count),
        (np.arange(class_count) + rng.integers(1, class_count, class_count)) % class_count,
    ] = np.inf
    zero_count = min(
        round(noise.sparsity * class_count * (class_count - 1)), class_count * (class_count - 2)
    )
    is_allowed.flat[np.argsort(order, axis=None)[:zero_count]] = False
    errors = noise.label_error * is_allowed / is_allowed.sum(1, keepdims=True)
    return errors + (1 - noise.label_error) * np.eye(class_count)


def _corrupt_labels(labels: np.ndarray, matrix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Resample `labels` from `matrix`; in a multi-label task, each label independently."""

    def resample_classes(classes: np.ndarray) -> np.ndarray:
        return rng.multinomial(1, matrix[classes]).argmax(1)

    if labels.ndim == 1:
        return resample_classes(labels)
    rows, classes = labels.nonzero()
    result = np.zeros_like(labels)
    result[rows, resample_classes(classes)] = 1
    return result
