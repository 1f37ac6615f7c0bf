"""Partitioning records among clients."""

import heapq

import numpy as np

from fedmm_audit.config.data import PartitionSettings
from fedmm_audit.data.splits import group_by
from fedmm_audit.errors import InputError
from fedmm_audit.streams import derive_rng

_DIRICHLET_DRAWS = 100

Clients = tuple[np.ndarray, ...]


def partition_rows(
    train: np.ndarray,
    aux: np.ndarray,
    labels: np.ndarray,
    owners: np.ndarray | None,
    settings: PartitionSettings,
    seed: int,
) -> tuple[Clients, Clients]:
    """The training clients' rows, and the aux rows partitioned in the same way.

    `labels` and `owners`, the data's own clients, have an entry for every row of the dataset.
    """
    strata = _assign_strata(labels)
    if settings.name != "natural" and settings.shards is None:
        owners = None
    required_count = settings.min_records * settings.clients
    if owners is None and len(train) < required_count:
        raise InputError(
            f"{len(train)} training records cannot give {settings.clients} clients "
            f"{settings.min_records} each. Lower data.partition.clients or "
            "data.partition.min_records."
        )

    def assign_clients(rows: np.ndarray, purpose: str) -> Clients:
        rng = derive_rng(seed, purpose)
        if owners is None:
            client_count = max(1, round(settings.clients * len(rows) / len(train)))
            return _divide_rows(rows, client_count, strata, settings, rng)
        shards = 1 if settings.name == "natural" else settings.shards or 1
        return tuple(
            client
            for client_rows in group_by(rows, owners[rows])
            for client in _divide_rows(client_rows, shards, strata, settings, rng)
        )

    clients = tuple(
        client_rows
        for client_rows in assign_clients(train, "partition")
        if len(client_rows) >= settings.min_records
    )
    if not clients:
        raise InputError(
            f"No client holds {settings.min_records} training records. "
            "Lower data.partition.min_records."
        )
    return clients, assign_clients(aux, "aux partition") if len(aux) else ()


def _assign_strata(labels: np.ndarray) -> np.ndarray:
    """Return one class per record: in a multi-label task the rarest, so that it is skewed too."""
    if labels.ndim == 1:
        return labels
    return np.where(labels > 0, labels.sum(axis=0), np.inf).argmin(axis=1)


def _divide_rows(
    rows: np.ndarray,
    client_count: int,
    strata: np.ndarray,
    settings: PartitionSettings,
    rng: np.random.Generator,
) -> Clients:
    """Divide rows among `client_count` clients, or among as many as can hold `min_records`."""
    client_count = min(client_count, len(rows) // settings.min_records)
    if client_count <= 1:
        return (rows,)
    if settings.name == "iid":
        return group_by(rows, rng.permutation(len(rows)) % client_count)
    classes = group_by(np.arange(len(rows)), strata[rows])
    quotas = _draw_valid_quotas(
        [len(class_rows) for class_rows in classes], client_count, settings, rng
    )
    client_indices = np.empty(len(rows), np.int64)
    for class_rows, quota in zip(classes, quotas, strict=True):
        client_indices[class_rows] = rng.permutation(np.repeat(np.arange(client_count), quota))
    return group_by(rows, client_indices)


def _draw_valid_quotas(
    class_sizes: list[int], client_count: int, settings: PartitionSettings, rng: np.random.Generator
) -> np.ndarray:
    """Records by class and client, with `min_records` or more for every client."""
    for _ in range(_DIRICHLET_DRAWS):
        quotas = _draw_quotas(class_sizes, client_count, settings.alpha, rng)
        if quotas.sum(axis=0).min() >= settings.min_records:
            return quotas
    # With few classes and a small alpha almost no draw succeeds, so rebalance the last one.
    _rebalance_quotas(quotas, settings.min_records)
    return quotas


def _rebalance_quotas(quotas: np.ndarray, min_records: int) -> None:
    """In place, move records from the largest to the smallest client, up to `min_records`."""
    client_sizes = list(enumerate(quotas.sum(axis=0).tolist()))
    deficits = sorted(
        (level, client) for client, size in client_sizes for level in range(size, min_records)
    )
    size_heap = sorted((-size, client) for client, size in client_sizes)
    for _, recipient in deficits:
        negated_size, donor = size_heap[0]
        heapq.heapreplace(size_heap, (negated_size + 1, donor))
        moved_class = quotas[:, donor].argmax()
        quotas[moved_class, donor] -= 1
        quotas[moved_class, recipient] += 1


def _draw_quotas(
    class_sizes: list[int], client_count: int, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """FedMultimodal's draw: clients that reach the mean size get none of the later classes."""
    quotas = np.zeros((len(class_sizes), client_count), np.int64)
    client_sizes, mean_size = np.zeros(client_count, np.int64), sum(class_sizes) / client_count
    for quota, size in zip(quotas, class_sizes, strict=True):
        has_capacity = client_sizes < mean_size
        # Equivalent to zeroing full clients and renormalizing, which can divide zero by zero.
        proportions = rng.dirichlet(np.full(has_capacity.sum(), alpha))
        quota[has_capacity] = np.diff(np.rint(proportions.cumsum() * size), prepend=0)
        client_sizes += quota
    return quotas
