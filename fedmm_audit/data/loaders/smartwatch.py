"""The shipped sensor sample: seven shoulder exercises, recorded at the wrist."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.loaders.motion import HALF_OVERLAP, build_motion_corpus, cut_windows
from fedmm_audit.data.loaders.protocol import assign_splits

SAMPLE = Path(__file__).parents[1] / "samples" / "smartwatch" / "recordings.npz"
STEPS_PER_UNIT = 1000
"""Readings are stored as int16 thousandths."""
CREDIT = "Smartwatch recordings: Burns et al., arXiv 1802.01489, from seglearn 1.2.5. BSD-3-Clause."
TEST_SUBJECTS = {"9", "10"}


def read_corpus() -> Corpus:
    with np.load(SAMPLE) as sample:
        readings = sample["readings"].astype(np.float32) / STEPS_PER_UNIT
        signals = np.split(readings, np.cumsum(sample["lengths"])[:-1])
        table = pd.DataFrame({name: sample[name] for name in ("label", "subject", "arm")})
        classes = sample["classes"].tolist()
    table["location"] = [f"recording {number + 1}" for number in range(len(table))]
    table["split"] = assign_splits(table["subject"], TEST_SUBJECTS)
    windows, table = cut_windows(signals, table, HALF_OVERLAP)
    return build_motion_corpus(windows, table, classes, CREDIT, attributes=["arm"], public=True)
