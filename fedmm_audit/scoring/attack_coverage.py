"""What an attack missed or misjudged in an upload, found by comparing it with the undefended
update. That update reaches no attack."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedmm_audit.data.records import LABELS
from fedmm_audit.layout import Layout
from fedmm_audit.limitations import Cause, Limitation, Limitations, limit_if
from fedmm_audit.protocols import Evidence, Reconstruction, Upload

_TINY = 1e-60
_MAX_BITS_PER_ENTRY = 8
_MIN_BITS_PER_ENTRY = 0.1
_MIN_UNREAD_BITS = 512
_INFORMATION_RATIO = 8
_MIN_TENSOR_SIZE = 256
_VARIANCE_RATIO = 9
_TOLERATED_ENERGY_SHARE = 0.25


def check_reconstructions(
    layout: Layout,
    reconstructions: Sequence[Reconstruction],
    updates: Iterable[tuple[Upload, Evidence, np.ndarray]],
    tests_model_fit: bool,
) -> list[Reconstruction]:
    """Return `reconstructions` with limitations appended. `updates` has each one's upload, the
    attacker's bounds, and the undefended update. `tests_model_fit` requires that the latter comes
    from the same batches and dropout masks as the upload.
    """
    checked, information = [], []
    for reconstruction, (upload, evidence, undefended) in zip(
        reconstructions, updates, strict=True
    ):
        estimate, bounds = evidence.estimate.numpy(), (evidence.low.numpy(), evidence.high.numpy())
        mismatch = (
            check_model_fit(layout, undefended, estimate, bounds, evidence.deviation.numpy())
            if tests_model_fit and not evidence.limitations
            else ()
        )
        checked.append({k: guess.with_limitations(mismatch) for k, guess in reconstruction.items()})
        information.append(
            estimate_information(layout, undefended, (upload.update.numpy(), estimate))
        )
    # The median over victims, since one update alone can happen to favour a tensor.
    bits = {name: float(np.median([row[name] for row in information])) for name in layout.shapes}
    for reconstruction in checked:
        input_layers = frozenset().union(
            *(guess.tensors_read or () for name, guess in reconstruction.items() if name != LABELS)
        )
        for name, guess in reconstruction.items():
            if guess.tensors_read is not None:
                # Labels show in every layer.
                read_elsewhere = frozenset() if name == LABELS else input_layers
                unread = check_unread_tensors(layout, bits, guess.tensors_read, read_elsewhere)
                reconstruction[name] = guess.with_limitations(unread)
    return checked


def estimate_information(
    layout: Layout, undefended: np.ndarray, views: Iterable[np.ndarray]
) -> dict[str, float]:
    """For each tensor, the bits per entry of a Gaussian channel with the best view's correlation
    to the undefended update."""
    bits = dict.fromkeys(layout.shapes, 0.0)
    for view in views:
        for name, span in layout.slices.items():
            truth, observed = undefended[span].astype(np.float64), view[span].astype(np.float64)
            explained = (truth @ observed) ** 2 / ((truth @ truth) * (observed @ observed) + _TINY)
            unexplained = max(1 - float(explained), 4.0**-_MAX_BITS_PER_ENTRY)
            bits[name] = max(bits[name], -np.log2(unexplained) / 2)
    return bits


def check_unread_tensors(
    layout: Layout, bits: Mapping[str, float], read: frozenset[str], read_elsewhere: frozenset[str]
) -> Limitations:
    """A limitation if tensors that no guess depends on hold far more than those in `read`.

    `read_elsewhere` holds the input layers of the other modalities.
    """
    sizes = dict(zip(layout.shapes, layout.sizes, strict=True))
    read = read & sizes.keys()
    read_bits = sum(bits[name] * sizes[name] for name in read)
    read_rate = read_bits / max(1, sum(sizes[name] for name in read))
    min_rate = max(_MIN_BITS_PER_ENTRY, _INFORMATION_RATIO * read_rate)
    unread = {
        name: bits[name] * size
        for name, size in sizes.items()
        if name not in read | read_elsewhere and bits[name] >= min_rate
    }
    is_informative = sum(unread.values()) > max(_MIN_UNREAD_BITS, read_bits)
    return limit_if(
        is_informative, Cause.UNREAD_TENSORS, max(unread, key=unread.__getitem__, default="")
    )


def check_model_fit(
    layout: Layout,
    undefended: np.ndarray,
    estimate: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    deviation: np.ndarray,
) -> Limitations:
    """A limitation if a tensor has far more, or far less, noise than the attack was told."""
    for name, span in layout.slices.items():
        kept = estimate[span] != 0
        truth, observed, low, high, noise = (
            values[span][kept].astype(np.float64)
            for values in (undefended, estimate, *bounds, deviation)
        )
        if len(observed) < _MIN_TENSOR_SIZE:
            continue
        # Clipping scales an update by a factor that the attack need not know.
        truth *= (truth @ observed) / (truth @ truth + _TINY)
        claimed, tolerance = noise @ noise, _TOLERATED_ENERGY_SHARE * (observed @ observed)
        excess = np.square(truth - truth.clip(low, high)).sum()
        is_noisier = excess > _VARIANCE_RATIO * claimed + tolerance
        is_cleaner = claimed > _VARIANCE_RATIO * np.square(truth - observed).sum() + tolerance
        if is_noisier or is_cleaner:
            return (Limitation(Cause.MODEL_MISMATCH, name),)
    return ()
