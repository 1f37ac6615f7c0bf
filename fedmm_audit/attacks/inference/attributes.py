"""What an update says of its client, learned from synthetic clients with auxiliary records."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from torch import Tensor
from torch.nn.functional import normalize

from fedmm_audit.attacks.inference.inputs import ProbeObservation, ShadowClients
from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.data.attributes import LABEL_MIX
from fedmm_audit.protocols import Upload
from fedmm_audit.streams import derive_rng
from fedmm_audit.target.audit_target import AuditTarget

_ENTRIES_PER_TENSOR = 8192
_RIDGES = (0.03, 1.0)
_MOST_FOLDS = 4


def draw_shadows(
    sources: list[np.ndarray],
    origins: np.ndarray,
    strata: np.ndarray,
    sizes: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], np.ndarray]:
    """The rows and origins of shadow clients.

    Each resamples one source to the size of some victim, with its labels' shares disturbed.
    """
    chosen, rows = np.resize(rng.permutation(len(sources)), count), []
    for source in chosen:
        source_rows, size = sources[source], rng.choice(sizes)
        odds = rng.exponential(size=strata.max() + 1)[strata[source_rows]]
        rows.append(
            rng.choice(source_rows, size, replace=size > len(source_rows) // 2, p=odds / odds.sum())
        )
    return rows, origins[chosen]


class Summary(NamedTuple):
    """What is kept of one update."""

    views: tuple[np.ndarray, ...]
    """Alternative features, each of length about 1."""
    by_class: np.ndarray
    """The last layer's bias and row sums."""
    stated: tuple[np.ndarray, float] | None = None
    """Each class's share as a FedGen client counted it, and the deviation of its noise."""


class Summarizer:
    def __init__(self, model: AuditTarget) -> None:
        self.model, rng = model, derive_rng(0, "summary")
        self.entries = {
            name: torch.from_numpy(np.sort(rng.permutation(size)[:_ENTRIES_PER_TENSOR]))
            for name, size in zip(model.layout.shapes, model.layout.sizes, strict=True)
        }
        layers = (encoder.first_layer for encoder in model.encoders.values())
        self.firsts = [(layer.weight, layer.bias) for layer in layers if layer and layer.bias]

    def __call__(self, upload: Upload) -> Summary:
        """The views are a sample of every tensor, the first layers, and those layers' inputs."""
        tensors = self.model.layout.split(upload.update)
        sampled = {name: tensors[name].flatten()[indices] for name, indices in self.entries.items()}
        inputs = [
            moment
            for weight, bias in self.firsts
            for moment in _input_moments(tensors[weight].flatten(1), tensors[bias])
        ]
        views = (list(sampled.values()), [sampled[weight] for weight, _ in self.firsts], inputs)
        by_class = torch.zeros(len(self.model.schema.classes), 2)
        if output := self.model.output_spec:
            matrix = output.affine.build_matrix(tensors)
            by_class[-len(matrix) :] = torch.stack((matrix[:, -1], matrix[:, :-1].sum(1)), 1)
        stated = None
        if upload.label_counts:
            counts, deviation = upload.label_counts.in_records(records := sum(upload.sizes))
            stated = counts / records, deviation / records
        return Summary(
            tuple(_concatenate_normalized(view) for view in views if view), by_class.numpy(), stated
        )


def _input_moments(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """A gradient is errors times inputs. Squaring takes out the errors' signs, which follow the
    labels, and leaves the inputs' weighted mean and second moments."""
    narrow = weight.shape[1] ** 2 <= _ENTRIES_PER_TENSOR
    return bias @ weight, (weight.T @ weight).flatten() if narrow else weight.square().sum(0)


def _concatenate_normalized(parts: list[Tensor]) -> np.ndarray:
    return (
        torch.cat([normalize(part, dim=0, eps=1e-30) for part in parts]).numpy() / len(parts) ** 0.5
    )


def build_views(summaries: list[Summary]) -> list[np.ndarray]:
    return [np.array(view) for view in zip(*(summary.views for summary in summaries), strict=True)]


def infer_attributes(
    attack: Attack, observation: ProbeObservation, shadows: ShadowClients, _: object
) -> dict[str, np.ndarray]:
    summarize = Summarizer(shadows.model)

    def summarize_clients(uploads: Iterable[Upload], clients: Iterable[int]) -> list[Summary]:
        summaries: dict[int, Summary] = {}
        for upload in uploads:
            summaries |= dict.fromkeys(upload.clients, summarize(upload))
        return [summaries[client] for client in clients]

    training = summarize_clients(observation.shadow_uploads, range(len(shadows.origins)))
    victims = summarize_clients(observation.uploads, observation.victims)
    predictions = predict_attributes(shadows, build_views(training), build_views(victims))
    return predictions | {LABEL_MIX: label_shares(training, shadows.label_shares, victims)}


def predict_attributes(
    shadows: ShadowClients, shadow_views: list[np.ndarray], victim_views: list[np.ndarray]
) -> dict[str, np.ndarray]:
    predictions = {}
    for name, values in shadows.attributes.items():
        is_labelled = ~np.isnan(values)
        views = [view[is_labelled] for view in shadow_views]
        predictions[name] = predict_attribute(
            views, values[is_labelled] > 0, shadows.origins[is_labelled], victim_views
        )
    return predictions


def predict_attribute(
    shadows: list[np.ndarray], answers: np.ndarray, origins: np.ndarray, victims: list[np.ndarray]
) -> np.ndarray:
    """A score for each victim, from the view and ridge that do best on held-out origins."""
    if answers.all() or not answers.any():
        return np.zeros(len(victims[0]))

    def compute_validation_auc(choice: tuple[int, float]) -> float:
        folds = min(_MOST_FOLDS, len(set(origins)))
        if folds < 2:
            return 0.0
        scores = cross_val_predict(
            Ridge(choice[1]), shadows[choice[0]], answers, groups=origins, cv=GroupKFold(folds)
        )
        return float(roc_auc_score(answers, scores))

    view, ridge = max(
        ((v, r) for v in range(len(shadows)) for r in _RIDGES), key=compute_validation_auc
    )
    return Ridge(ridge).fit(shadows[view], answers).predict(victims[view])


def label_shares(shadows: list[Summary], shares: np.ndarray, victims: list[Summary]) -> np.ndarray:
    """Each victim's share of each class, by one rule for all classes but an offset.

    Shares that a client stated are weighed against the rule's, each by its precision.
    """
    size = np.sqrt(np.square([summary.by_class for summary in shadows]).mean((0, 1))) + 1e-30

    def build_features(summaries: list[Summary]) -> np.ndarray:
        raw = np.array([summary.by_class for summary in summaries], np.float64)
        unit = raw / (np.linalg.norm(raw, axis=1, keepdims=True) + 1e-30)
        classes = np.tile(np.eye(raw.shape[1]), (len(raw), 1, 1))
        return np.concatenate((raw / size, unit, unit.clip(min=0), classes), 2).reshape(
            len(raw) * raw.shape[1], -1
        )

    rule = Ridge(0.01).fit(build_features(shadows), shares.ravel())
    residual_variance = (
        np.square(rule.predict(build_features(shadows)) - shares.ravel()).mean() + 1e-12
    )
    predictions = rule.predict(build_features(victims)).reshape(len(victims), -1)
    for row, victim in zip(predictions, victims, strict=True):
        if victim.stated:
            stated, deviation = victim.stated
            row += residual_variance / (residual_variance + deviation**2) * (stated - row)
    return predictions.clip(1e-9, 1)
