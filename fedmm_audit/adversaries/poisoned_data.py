"""Selection of malicious clients, and data poisoning."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedmm_audit.cache import compute_digest
from fedmm_audit.config.robustness import PoisoningSettings
from fedmm_audit.data.free_text import is_free_text
from fedmm_audit.data.records import Dataset, RecordOverrides
from fedmm_audit.errors import InputError, suggest
from fedmm_audit.streams import derive_rng

_TRIGGERED_FRACTION = 0.5
"""The other records stay clean, so that the model learns the trigger and not the target."""


def poison_dataset(data: Dataset, settings: PoisoningSettings | None, seed: int) -> Dataset:
    if settings is None:
        return data
    count = round(settings.fraction * len(data.clients))
    malicious = np.sort(derive_rng(seed, "malicious").permutation(len(data.clients))[:count])
    rows = np.concatenate([np.empty(0, np.int64), *(data.clients[client] for client in malicious)])
    records, schema = data.open(), data.schema
    edits = RecordOverrides(
        records.labels.copy(), {k: np.array(v) for k, v in records.lengths.items()}
    )
    if settings.name == "label_flip":
        labels = edits.labels[rows]
        edits.labels[rows] = (
            1 - labels if schema.multi_label else (labels + 1) % len(schema.classes)
        )
    elif settings.name == "backdoor":
        modality, target = resolve_backdoor(data, settings)
        triggered = rows[derive_rng(seed, "backdoor").random(len(rows)) < _TRIGGERED_FRACTION]
        edits.labels[triggered] = (
            np.eye(len(schema.classes))[target] if schema.multi_label else target
        )
        edits = replace(edits, triggered_rows={modality: triggered})
    return replace(
        data,
        edits=edits,
        malicious=frozenset(malicious.tolist()),
        realised=data.realised | {"malicious_share": count / len(data.clients)},
        digest=compute_digest(data.digest, settings.plain(), seed),
    )


def resolve_backdoor(data: Dataset, settings: PoisoningSettings) -> tuple[str, int]:
    """Return the trigger's modality, and the target's class index."""
    names = [modality.name for modality in data.schema.modalities]
    modality = names[_find_index("modality", settings.modality, names)]
    if isinstance(settings.target, str) and settings.target not in data.schema.classes:
        if settings.target in data.class_indices:
            return modality, data.class_indices[settings.target]
        if is_free_text(settings.target):
            raise InputError(
                "poisoning.target is as long as a sentence and is not a public class name. Give "
                "the class's index from 0 in sorted order, or set data.public_labels=true."
            )
    return modality, _find_index("target", settings.target, data.schema.classes)


def _find_index(key: str, requested: str | int, names: Sequence[str]) -> int:
    class_indices = {str(index): index for index in range(len(names))}
    if isinstance(requested, str):
        class_indices |= {name: index for index, name in enumerate(names)}
    if str(requested) not in class_indices:
        raise InputError(
            f"poisoning.{key}={requested!r} is not in the data. {suggest(requested, names)}"
        )
    return class_indices[str(requested)]
