"""Distinguishing a signal table's time and index columns from its channels."""

import re
from collections.abc import Sequence

import numpy as np

from fedmm_audit.data.tables import fold_case

_LONG_UNIT = r"(?:(?:milli|micro|nano)?sec(?:ond)?s?|millis|micros|nanos)"
_UNIT = rf"(?:{_LONG_UNIT}|[mnuμ]?s|[mnuμ]secs?|min(?:ute)?s?|h|hours?)"
_QUALIFIER = r"(?:elapsed|unix|epoch|utc|local|rel(?:ative)?|abs(?:olute)?|system|device)"
# Matched without separators, so that TimeMs, time_ms and `Time [ms]` are one name.
_TIME_NAME = re.compile(
    rf"{_QUALIFIER}*(?:t|time|timestamp|date|datetime|elapsed|{_LONG_UNIT})s?"
    rf"{_QUALIFIER}*(?:(?:in)?{_UNIT})?|index|idx|unnamed0"
)
_TIME_PREFIX = re.compile(r"time(stamp)?[\W_].*")
# These also name measurements, such as `reaction_time` and `RR (ms)`, so the values decide.
_POSSIBLE_TIME_NAME = re.compile(
    rf".*(?:time|sample|frame|epoch|clock|tick|counter|index).*|(?:.*[(\[_] ?)?{_UNIT} ?[)\]]?"
    r"|step|row|id|n|no\.?|#"
)


def is_time_column(header: str, values: Sequence[float]) -> bool:
    """`values` are the column's first, with NaN where a cell is not a number."""
    name = fold_case(header)
    if _TIME_PREFIX.fullmatch(name) or _TIME_NAME.fullmatch(re.sub(r"[\W_]", "", name)):
        return True
    return bool(_POSSIBLE_TIME_NAME.fullmatch(name)) and _resembles_timestamps(np.array(values))


def _resembles_timestamps(values: np.ndarray) -> bool:
    if not np.isfinite(values).all():
        return bool(np.isnan(values).all())  # Formatted times, such as 12:00:01.
    increments = np.diff(values)
    # A coarse clock repeats some values.
    return bool((increments >= 0).all() and 2 * (increments > 0).sum() > len(increments))
