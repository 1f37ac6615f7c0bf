"""Settings of which uploads are attacked."""

import re
from math import inf
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from fedmm_audit.config.base import Settings


def band_limits(band: str) -> tuple[int, float]:
    """The minimum and maximum record counts of a band such as `1`, `2-4` or `17+`."""
    match = re.fullmatch(r"([1-9]\d*)(?:(\+)|-([1-9]\d*))?", band)
    if not match or int(match[3] or match[1]) < int(match[1]):
        raise ValueError("a band of client sizes looks like 1, 2-4 or 17+")
    return int(match[1]), inf if match[2] else int(match[3] or match[1])


def _parse_band(value: Any) -> str:
    band_limits(str(value))
    return str(value)


Bands = dict[Annotated[str, BeforeValidator(_parse_band)], NonNegativeInt]


def _parse_round(value: Any) -> int | str:
    if value in ("first", "last"):
        return str(value)
    if not str(value).isdecimal() or int(value) < 1:
        raise ValueError("a round is first, last or a number from 1")
    return int(value)


Round = Annotated[int | Literal["first", "last"], BeforeValidator(_parse_round)]


class VictimSettings(Settings):
    rounds: Annotated[tuple[Round, ...], Field(min_length=1)] = ("first", "last")
    """The rounds whose uploads are attacked."""
    bands: Bands = {"1": 4, "2-4": 1, "5-16": 1, "17+": 1}
    """How many victims of each client size are attacked, for each seed and round."""
    subsets: bool = False
    """Larger clients may stand in for a band, by training on its fewest records. If no client is
    in any band, this is turned on, and the sizes that exist are attacked too."""

    def round_numbers(self, rounds: int) -> list[int]:
        named = {"first": 1, "last": rounds}
        return sorted({named[r] if isinstance(r, str) else r for r in self.rounds})
