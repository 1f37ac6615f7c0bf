"""Slices: the results of all attacks for one round, client size, modality and metric."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedmm_audit.limitations import Cause, Limitations, decode_limitations
from fedmm_audit.reporting.run import ALL_CLIENTS, WORST_CASE_ROUND
from fedmm_audit.scoring.verdicts import SCALES

LEAK, NOT_BROKEN, UNDECIDED, UNTESTED = "leak", "no_leak_found", "undecided", "untested"
DIVERGED = "diverged"
"""The verdict on a variant whose training diverged and that has no detected leak."""
VIOLATED = "violated"
"""The verdict of an audit that refutes a claimed epsilon."""
_HEADLINE_METRICS = ("psnr", "snr", "token_f1", "cell_accuracy", "label_overlap", "tpr_at_1pct_fpr")

Row = Any
"""A row of `results.csv`, as a named tuple."""
RoundBand = tuple[int, str]
"""A round and a band of client sizes."""


@dataclass(frozen=True)
class Slice:
    round_band: RoundBand
    modality: str
    metric: str
    rows: Sequence[Row]
    """One for each attack that was run."""

    @property
    def margin(self) -> float:
        return SCALES[self.metric].margin

    @property
    def is_inference(self) -> bool:
        """Membership and attributes concern the whole run, rather than one round and band."""
        return self.round_band[1] == ALL_CLIENTS

    @property
    def is_worst_case(self) -> bool:
        return self.round_band[0] == WORST_CASE_ROUND

    @property
    def is_attribute(self) -> bool:
        return self.is_inference and self.modality.startswith("attr_")

    @property
    def is_headline(self) -> bool:
        """Whether `metric` is the modality's primary metric."""
        return self.metric in _HEADLINE_METRICS or self.is_attribute

    @cached_property
    def strongest(self) -> Row:
        # By gain, since attacks may have had different victims and so different baselines.
        # Among attacks without a positive gain, prefer a defense-aware one.
        return max(self.rows, key=lambda r: (max(r.gain, 0), r.defense_aware is True, r.gain))

    @cached_property
    def verdict(self) -> str:
        verdicts = {row.verdict for row in self.rows}
        if not verdicts or LEAK in verdicts:
            return LEAK if verdicts else UNTESTED
        # An inconclusive attack blocks NOT_BROKEN only if its estimate exceeds the margin.
        has_undecided_attack = any(
            row.status == "ok" and row.verdict == UNDECIDED for row in self.rows
        )
        return (
            UNDECIDED
            if has_undecided_attack or self.exceeds_margin or NOT_BROKEN not in verdicts
            else NOT_BROKEN
        )

    @property
    def exceeds_margin(self) -> bool:
        """Whether the point estimate of the gain reaches the margin, regardless of its interval."""
        return bool(self.rows) and self.strongest.gain >= self.margin

    @property
    def is_small(self) -> bool:
        """Whether the upper confidence bound of each leak's gain is below the margin."""
        return not self.exceeds_margin and all(
            row.gain_high < self.margin for row in self.rows if row.verdict == LEAK
        )


def is_leak(row: Row) -> bool:
    """Whether the row is an attack's score, rather than a cost or an audit of epsilon."""
    return isinstance(row.attack, str) and isinstance(row.modality, str)


def get_round_band(row: Row) -> RoundBand:
    return WORST_CASE_ROUND if row.worst_case is True else int(row.round), row.victims


def get_limitations(row: Row) -> Limitations:
    return decode_limitations(row.limitations, row.limitation_details)


def find_blocking_limitations(rows: Sequence[Row]) -> Limitations:
    """The fewest limitations of any attack, preferring attacks that model the defense."""
    return min(
        map(get_limitations, rows),
        key=lambda limitations: (
            any(item.cause == Cause.DEFENSE_IGNORED for item in limitations),
            len(limitations),
        ),
        default=(),
    )


def filter_by_verdict(slices: Iterable[Slice], verdict: str) -> list[Slice]:
    return [leak for leak in slices if leak.verdict == verdict]


def combine_verdicts(slices: Sequence[Slice]) -> str:
    """LEAK if any slice leaks; UNDECIDED if a whole modality is undecided. Single undecided slices
    do not affect the verdict, so callers must report them."""
    verdicts = {leak.verdict for leak in slices} - {UNTESTED}
    if not verdicts or LEAK in verdicts:
        return LEAK if verdicts else UNTESTED
    return UNDECIDED if is_inconclusive(slices) or list_undecided_modalities(slices) else NOT_BROKEN


def is_inconclusive(slices: Sequence[Slice]) -> bool:
    """Whether a headline estimate exceeds its margin, or no slice is NOT_BROKEN."""
    return any(
        leak.exceeds_margin and leak.is_headline for leak in slices
    ) or not filter_by_verdict(slices, NOT_BROKEN)


def list_undecided_modalities(slices: Sequence[Slice]) -> list[str]:
    """The modalities that are undecided in every tested slice."""
    decided = {leak.modality for leak in slices if leak.verdict in (LEAK, NOT_BROKEN)}
    undecided = (leak.modality for leak in filter_by_verdict(slices, UNDECIDED))
    return list(dict.fromkeys(name for name in undecided if name not in decided))


def has_only_small_leaks(slices: Iterable[Slice]) -> bool:
    leaks = filter_by_verdict(slices, LEAK)
    return bool(leaks) and all(leak.is_small for leak in leaks)
