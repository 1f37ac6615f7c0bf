"""Victim selection. It depends on client sizes and the schedule, never on records."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from math import inf

import numpy as np

from fedmm_audit.config.victims import VictimSettings, band_limits
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.streams import derive_rng


@dataclass(frozen=True)
class Victim:
    client: int
    band: str
    records: int | None = None
    """In a worst-case probe, how few of its records the client trains on."""


def choose_victims(
    runs: Sequence[tuple[Schedule, Sequence[int]]], round_number: int, settings: VictimSettings
) -> dict[int, list[Victim]]:
    """By seed, from each run's schedule and client sizes. Clients that no earlier seed took come
    first, then those in the round's cohort."""
    chosen: dict[int, list[Victim]] = {}
    taken: set[tuple[str, int]] = set()
    for schedule, sizes in runs:
        uploaded = set(schedule.cohort(round_number).clients)
        candidates = schedule.permute_clients(round_number).tolist()
        chosen[schedule.seed] = []
        for band, count in settings.bands.items():
            min_size, max_size = band_limits(band)
            eligible = [
                c
                for c in candidates
                if min_size <= sizes[c] <= (inf if settings.subsets else max_size)
            ]
            ranks = {c: ((band, c) in taken, c not in uploaded) for c in eligible}
            members = nsmallest(count, ranks, ranks.__getitem__)
            chosen[schedule.seed] += [
                Victim(c, band, min_size if sizes[c] > max_size else None) for c in members
            ]
            taken.update((band, client) for client in members)
    return chosen


def find_band(size: int, settings: VictimSettings | None = None) -> str:
    """The first attacked band that holds this client size, or else the default band that does."""
    attacked = [band for band, count in settings.bands.items() if count] if settings else []
    limits = {band: band_limits(band) for band in (*attacked, *VictimSettings().bands)}
    return next(
        band for band, (min_size, max_size) in limits.items() if min_size <= size <= max_size
    )


def extend_bands(settings: VictimSettings, sizes: Collection[int]) -> VictimSettings:
    """If no client has a requested size: the sizes that exist too, and subsets of their records."""
    requested = {band: count for band, count in settings.bands.items() if count}
    existing = sorted({find_band(size, settings) for size in sizes}, key=band_limits)
    if not requested or requested.keys() & set(existing):
        return settings
    if settings.subsets and min(band_limits(band)[0] for band in requested) <= max(
        sizes, default=0
    ):
        return settings
    bands = requested | dict.fromkeys(existing, min(requested.values()))
    return settings.model_copy(update={"bands": bands, "subsets": True})


def limit_victims(victims: list[Victim], bands: dict[str, int] | None) -> list[Victim]:
    if bands is None:
        return victims
    return [
        v for band, count in bands.items() for v in [v for v in victims if v.band == band][:count]
    ]


def sample_probe_cohort(client: int, schedule: Schedule, round_number: int) -> tuple[int, ...]:
    """A synthetic cohort of the usual size that holds `client`."""
    others = np.delete(np.arange(schedule.population), client)
    drawn = derive_rng(schedule.seed, "probe", round_number, client).permutation(others)
    return (client, *drawn[: schedule.cohort_size - 1].tolist())
