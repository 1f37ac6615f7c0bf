"""Splitting records into train, dev, test and auxiliary sets."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.tables import fold_case
from fedmm_audit.errors import InputError
from fedmm_audit.streams import derive_rng

SPLITS = ("train", "dev", "test", "aux")
DECOY_SPLIT = "decoy"
"""Records that only the scoring sees. A manifest cannot name this split."""
_SPLIT_SYNONYMS = {"training": "train", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "dev"
)
# Units differ in size, so a draw is repeated until its record count is within tolerance.
_MAX_DRAWS = 100
_SIZE_TOLERANCE = 0.15
# The aux split takes whole clients unless it would exceed its target size by this factor.
_MAX_AUX_SIZE_RATIO = 2
# With fewer subjects, a dev split would be one or two people and cost as many clients.
_MIN_SUBJECTS_FOR_DEV = 30


def normalize_split_name(name: str) -> str:
    name = fold_case(name)
    return _SPLIT_SYNONYMS.get(name, name)


def encode_names(names: Sequence[Hashable]) -> np.ndarray:
    """Encode `names` as integers from 0, in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


def split_corpus(corpus: Corpus, settings: DataSettings) -> dict[str, np.ndarray]:
    """Each split's rows. Those that the corpus does not name are drawn from `train`."""
    split_names = np.full(len(corpus.labels), "train") if corpus.splits is None else corpus.splits
    rows = {name: np.flatnonzero(np.asarray(split_names) == name) for name in SPLITS}
    if not len(rows["train"]):
        raise InputError("No usable record is in the train split, so there is nothing to train on.")

    def hold_out(name: str, drawn: np.ndarray) -> None:
        rows[name], rows["train"] = drawn, np.setdiff1d(rows["train"], drawn)

    units = _encode_units(corpus.subjects, corpus.blocks, size=len(split_names))
    # Aux goes first, so that test records come from the same clients as training records.
    if not len(rows["aux"]):
        hold_out("aux", _draw_aux(corpus, rows["train"], units, settings))
    if not len(rows["test"]):
        rng = derive_rng(settings.seed, "test split")
        hold_out("test", _draw_rows(rows["train"], units, settings.test_fraction, rng))
    if not len(rows["test"]):
        raise InputError(_explain_empty_test_split(corpus, settings))
    if not len(rows["dev"]):
        if _dev_may_share_subjects(corpus, rows, units):
            units = _encode_units(corpus.blocks, size=len(split_names))
        rng = derive_rng(settings.seed, "dev split")
        hold_out("dev", _draw_rows(rows["train"], units, settings.dev_fraction, rng))
    return rows


def _encode_units(*groupings: Sequence[str] | None, size: int) -> np.ndarray:
    """Each record's unit under the first grouping there is; else each record is its own."""
    return next((encode_names(names) for names in groupings if names is not None), np.arange(size))


def _dev_may_share_subjects(corpus: Corpus, rows: dict[str, np.ndarray], units: np.ndarray) -> bool:
    if corpus.subjects is None:
        return False
    train_units = np.unique(units[rows["train"]])
    test_overlaps_train = bool(np.isin(units[rows["test"]], train_units).any())
    return test_overlaps_train or (
        corpus.blocks is not None and len(train_units) < _MIN_SUBJECTS_FOR_DEV
    )


def _draw_aux(
    corpus: Corpus, rows: np.ndarray, units: np.ndarray, settings: DataSettings
) -> np.ndarray:
    """Draw whole clients, or smaller units if whole clients exceed the size limit."""
    fraction, rng = settings.aux_fraction, derive_rng(settings.seed, "aux split")
    if corpus.clients is not None:
        clients = merge_linked(encode_names(corpus.clients), units)
        drawn = _draw_rows(rows, clients, fraction, rng, min_remaining=2)
        if 0 < len(drawn) <= _MAX_AUX_SIZE_RATIO * fraction * len(rows):
            return drawn
    return _draw_rows(rows, units, fraction, rng, min_remaining=2)


def merge_linked(groups: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Assign one ID to groups that share a unit, such as clients that share a subject."""
    nodes = groups.max() + units.max() + 2
    links = coo_array((np.ones(len(groups)), (groups, groups.max() + 1 + units)), (nodes, nodes))
    _, components = connected_components(links, directed=False)
    _, lowest = np.unique(components, return_index=True)
    return lowest[components[groups]]


def group_by(rows: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows of each key, in the keys' order."""
    order = np.argsort(keys, kind="stable")
    return tuple(np.split(rows[order], np.flatnonzero(np.diff(keys[order])) + 1))


def _draw_rows(
    rows: np.ndarray,
    units: np.ndarray,
    fraction: float,
    rng: np.random.Generator,
    min_remaining: int = 1,
) -> np.ndarray:
    """Draw the rows of about `fraction` of the units: at least one, if `min_remaining` are left."""
    names, sizes = np.unique(units[rows], return_counts=True)
    unit_count = min(max(1, round(fraction * len(names))), len(names) - min_remaining)
    if fraction == 0 or unit_count < 1:
        return rows[:0]
    target_size = fraction * len(rows)
    attempts = []
    for _ in range(_MAX_DRAWS):
        chosen = rng.choice(len(names), unit_count, replace=False)
        attempts.append((abs(sizes[chosen].sum() / target_size - 1), chosen))
        if attempts[-1][0] <= _SIZE_TOLERANCE:
            break
    _, chosen = min(attempts, key=lambda attempt: attempt[0])
    return rows[np.isin(units[rows], names[chosen])]


def _explain_empty_test_split(corpus: Corpus, settings: DataSettings) -> str:
    if settings.test_fraction == 0:
        cause = "the data name no test split and data.test_fraction is 0"
    else:
        unit = "subject" if corpus.subjects is not None else "record or recording"
        cause = f"the training data hold a single {unit}, which a split cannot divide"
    return f"There is nothing to test on: {cause}."
