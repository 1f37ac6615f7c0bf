"""DP-SGD in local training. One object samples, clips, adds noise and accounts, so they agree."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import DpSgdSettings
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import Dataset, Records
from fedmm_audit.defenses import accounting
from fedmm_audit.errors import InputError
from fedmm_audit.federation.local import clip_rows, count_steps, step_weights
from fedmm_audit.protocols import Assignment, Context, Evidence, Guarantee, Upload
from fedmm_audit.streams import standard_normal
from fedmm_audit.target.audit_target import AuditTarget


class TrainingNoise(Defense):
    """Describes to adaptive attacks the noise that DP-SGD has already added."""

    deviation: float

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        return evidence.noised(self.deviation * upload.noise_factor)


@dataclass(frozen=True)
class PrivateTraining:
    """The sampling rate, steps and divisor follow from `client_size`, never from a real size."""

    model: AuditTarget
    records: Records
    settings: DpSgdSettings
    train: TrainSettings
    client_size: int
    max_rounds: int
    unit_count: int
    subjects: np.ndarray | None = None
    """Each row's subject, where subjects are the unit."""

    @property
    def expected_batch(self) -> int:
        if self.train.optimizer == "fedsgd":
            return self.client_size
        return min(self.client_size, self.train.batch_size)

    @property
    def sample_rate(self) -> float:
        return self.expected_batch / self.client_size

    @property
    def steps(self) -> int:
        return count_steps(self.client_size, self.train)

    @cached_property
    def noise_multiplier(self) -> float:
        return accounting.resolve_noise_multiplier(
            self.settings, self.sample_rate, self.max_rounds * self.steps, self.unit_count
        )

    def compute_guarantees(self, rounds: int) -> list[Guarantee]:
        delta, noise = self.settings.get_delta(self.unit_count), self.noise_multiplier
        epsilon = accounting.epsilon(noise, self.sample_rate, rounds * self.steps, delta)
        return [Guarantee(epsilon, delta, self.settings.unit, "server", noise, self.unit_count)]

    def as_defense(self) -> TrainingNoise:
        each_step = self.noise_multiplier * self.settings.clip / self.expected_batch
        total = float(np.linalg.norm(step_weights(self.steps, self.train)))
        return TrainingNoise(name=self.settings.name, deviation=each_step * total)

    def batches(self, rows: np.ndarray, randomness: np.random.Generator) -> list[np.ndarray]:
        owners = rows if self.subjects is None else self.subjects[rows]
        units, unit_of_row = np.unique(owners, return_inverse=True)
        sampled = randomness.random((self.steps, len(units))) < self.sample_rate
        return [rows[chosen[unit_of_row]] for chosen in sampled]

    def gradient(self, assignments: list[Assignment], step: int, weights: Tensor) -> Tensor:
        active = assignments[: len(weights)]
        total = self.clipped_sums(
            [a.batches[step] for a in active], [a.randomness for a in active], weights
        )
        for row, assignment in zip(total, active, strict=True):
            noise = standard_normal(assignment.randomness, len(row)).to(row)
            row.add_(noise, alpha=self.noise_multiplier * self.settings.clip)
        return total.div_(self.expected_batch)

    def clipped_sums(
        self, rows: list[np.ndarray], streams: list[np.random.Generator], weights: Tensor
    ) -> Tensor:
        """For each client, a gradient sum whose L2 sensitivity to one unit is `clip`."""
        if self.subjects is None:
            return self.model.sum_clipped_gradients(
                weights, self.records, rows, streams, self.settings.clip
            )
        sums = weights.new_zeros(weights.shape)
        for client, (client_rows, randomness) in enumerate(zip(rows, streams, strict=True)):
            for subject in np.unique(self.subjects[client_rows]):
                subject_rows = client_rows[self.subjects[client_rows] == subject]
                gradient = self.model.compute_mean_gradients(
                    weights[client, None], self.records, [subject_rows], [randomness]
                )
                sums[client] += clip_rows(gradient[0], self.settings.clip)
        return sums


def build_private_training(
    settings: DpSgdSettings,
    train: TrainSettings,
    model: AuditTarget,
    data: Dataset,
    max_rounds: int,
) -> PrivateTraining:
    _check_model(model)
    subjects = _get_subjects(data) if settings.unit == "subject" else None
    public_sizes = [
        len(rows if subjects is None else set(subjects[rows])) for rows in data.aux_clients
    ]
    size = settings.client_size or round(np.mean(public_sizes or [train.batch_size]))
    unit_count = data.count_units(settings.unit)
    return PrivateTraining(
        model, data.open(), settings, train, size, max_rounds, unit_count, subjects
    )


def _check_model(model: AuditTarget) -> None:
    if mixing_layers := model.function.mixing_layers:
        raise InputError(
            f"dp_sgd cannot bound one record's influence through the batch normalization "
            f"{mixing_layers[0]!r} of {model.name}. Freeze it, or use GroupNorm."
        )
    if not (tensor_names := model.function.written_tensors):
        return
    layer, _, tensor = tensor_names[0].rpartition(".")
    writer = f"the layer {layer!r} of {model.name}" if layer else model.name
    raise InputError(
        f"dp_sgd: {writer} writes {tensor!r} during training. Only gradients are clipped and "
        "noised, so epsilon would not cover that tensor. Keep it constant (for a normalization "
        "layer, set track_running_stats=False), or use dp_fedavg."
    )


def _get_subjects(data: Dataset) -> np.ndarray:
    if data.subjects is None:
        raise InputError("dp_sgd with unit: subject needs data with a subject column.")
    held = np.concatenate([np.unique(data.subjects[rows]) for rows in data.clients])
    if shared := int((np.bincount(held) > 1).sum()):
        raise InputError(
            f"dp_sgd with unit: subject needs each subject's records at one client, but {shared} "
            "subjects are at several, where each client would spend their budget again. "
            "Use data.partition=natural, with clients that keep subjects whole."
        )
    return data.subjects
