"""Assumptions behind a failed attack that no black-box test can verify."""

from collections.abc import Iterator

from fedmm_audit.reporting.formatting import format_count
from fedmm_audit.reporting.summary import Configuration, format_names


def list_assumptions(configurations: list[Configuration]) -> Iterator[str]:
    """`configurations` must be defended variants."""
    if screened := [config for config in configurations if config.screening]:
        counts = [config.screening for config in screened if config.screening]
        uploads = format_count(sum(count["uploads"] for count in counts), "upload")
        absent = max(count["absent_clients"] for count in counts)
        other_clients = (
            f"The up to {absent:,} clients that never took part" if absent else "Other clients"
        )
        yield (
            f"All {uploads} of {format_names(screened)} were screened for weak protection. "
            f"{other_clients}, and later rounds, are assumed to be protected like the rest."
        )
    unscreened = [
        config
        for config in configurations
        if not config.screening and any(not leak.is_inference for leak in config.slices)
    ]
    if unscreened:
        yield (
            f"Other uploads of {format_names(unscreened)} were not screened, and are assumed to be "
            "protected like those attacked."
        )
    if externally_noised := [
        config
        for config in configurations
        if config.unseeded_defenses
        or any(defense["name"] == "command" for defense in config.settings["defense"])
    ]:
        yield (
            f"Any noise of {format_names(externally_noised)} comes from a command or from "
            "randomness outside its context. It is assumed to be unpredictable, with no seed that "
            "the server can recover."
        )
