"""Speech-specific slices and modalities of a run's tables."""

from collections.abc import Iterator

import numpy as np

from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.data.transcripts import LABELLED, UNLABELLED, is_transcribed

ONE_CLIP = "1"
"""The band of the clients whose transcripts are sought."""


def iter_transcript_slices(
    setup: ExperimentConfig, data: Dataset, rounds: list[int]
) -> Iterator[tuple[int, str, str]]:
    """Each round, with each kind of clip that is trained on in it and that kind's modality."""
    moca = setup.train.moca
    for round_number in rounds:
        relabelled = moca and round_number > moca.relabels_after(setup.train.rounds)
        for kind in _list_clip_kinds(setup, data) if relabelled else (LABELLED,):
            yield round_number, kind, f"{kind}_transcript"


def list_membership_modalities(setup: ExperimentConfig, data: Dataset) -> list[str]:
    """One, or one for labelled and one for unlabelled clips."""
    name = f"{setup.membership}_membership"
    if (
        setup.membership == "record"
        and data.schema.is_speech
        and len(_list_clip_kinds(setup, data)) > 1
    ):
        return [f"{kind}_{name}" for kind in (LABELLED, UNLABELLED)]
    return [name]


def get_record_modalities(setup: ExperimentConfig, data: Dataset, rows: np.ndarray) -> list[str]:
    names = list_membership_modalities(setup, data)
    if len(names) == 1:
        return names * len(rows)
    return np.where(is_transcribed(data.open().labels)[rows], *names).tolist()


def _list_clip_kinds(setup: ExperimentConfig, data: Dataset) -> tuple[str, ...]:
    labelled = is_transcribed(data.open().labels)[np.concatenate(data.clients)]
    return (
        (LABELLED,) if labelled.all() and not setup.noise.missing_label else (LABELLED, UNLABELLED)
    )
