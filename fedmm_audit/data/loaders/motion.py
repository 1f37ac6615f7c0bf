"""Windows of accelerometer and gyroscope readings.

A table describes recordings or windows, one a row, in the columns `label`, `subject`, `block` and
`location`, and optionally `split` and attributes. Signals hold three axes of each sensor.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.protocol import wrap_single_labels
from fedmm_audit.errors import InputError

WINDOW = 128
HALF_OVERLAP = WINDOW // 2


def cut_windows(
    signals: Sequence[np.ndarray], recordings: pd.DataFrame, stride: int
) -> tuple[np.ndarray, pd.DataFrame]:
    """Every whole window of every recording. A recording's windows form one block."""
    starts = [
        (recording, start)
        for recording, signal in enumerate(signals)
        for start in range(0, len(signal) - WINDOW + 1, stride)
    ]
    if not starts:
        raise InputError(f"No recording is as long as one window of {WINDOW} samples.")
    windows = np.stack([signals[recording][start : start + WINDOW] for recording, start in starts])
    table = recordings.iloc[[recording for recording, _ in starts]].reset_index(drop=True)
    locations = [
        f"{location}, window {start // stride + 1}"
        for location, (_, start) in zip(table["location"], starts, strict=True)
    ]
    blocks = [str(recording) for recording, _ in starts]
    return windows, table.assign(block=blocks, location=locations)


def build_motion_corpus(
    windows: np.ndarray,
    table: pd.DataFrame,
    classes: Sequence[str],
    credit: str,
    attributes: Sequence[str] = (),
    public: bool = False,
) -> Corpus:
    finite = np.isfinite(windows).all(axis=(1, 2))
    if not finite.all():
        location = table["location"].iloc[int(finite.argmin())]
        raise InputError(f"Cannot read {location}: a value is missing or not finite.")
    subjects = table["subject"].tolist()
    return Corpus(
        sources={
            "acc": Source("signal", windows[:, :, :3], max_length=WINDOW),
            "gyro": Source("signal", windows[:, :, 3:], max_length=WINDOW),
        },
        labels=wrap_single_labels(table["label"]),
        classes=tuple(classes),
        metric="macro_f1",
        clients=subjects,
        subjects=subjects,
        blocks=table["block"].tolist(),
        splits=table["split"].tolist() if "split" in table else None,
        attributes={name: table[name].tolist() for name in attributes},
        locations=table["location"].tolist(),
        public=public,
        credit=credit,
    )
