"""Galleries of originals and reconstructions, by round, band, modality and rank."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedmm_audit.reporting.formatting import (
    capitalize_first,
    format_number,
    format_round_band,
    format_score,
)
from fedmm_audit.reporting.run import WORST_CASE_ROUND
from fedmm_audit.reporting.slices import RoundBand
from fedmm_audit.reporting.summary import RunSummary, get_round_band_sort_key, group_by

_MAX_CHANNELS = 3
_CHANNEL_HEIGHT = 100


@dataclass(frozen=True)
class ExampleRow:
    """One attack's best, median and worst victim under one configuration."""

    label: str
    attack: str
    cards: list[dict[str, Any]]


@dataclass(frozen=True)
class Gallery:
    title: str
    is_headline: bool
    example_rows: dict[str, list[ExampleRow]]
    """By modality."""


def build_galleries(summary: RunSummary) -> list[Gallery]:
    groups = group_by(summary.run.examples, lambda e: (_get_round_band(e), _is_weaker(summary, e)))
    order = sorted(
        groups,
        key=lambda key: (key[0] != summary.headline, get_round_band_sort_key(key[0]), key[1]),
    )
    return [_build_gallery(summary, *key, groups[key]) for key in order]


def _get_round_band(example: dict) -> RoundBand:
    return WORST_CASE_ROUND if example["worst_case"] else example["round"], example["victims"]


def _is_weaker(summary: RunSummary, example: dict) -> bool:
    round_band = _get_round_band(example)
    leak = (
        summary.get_configuration(example["configuration"])
        .get_headline_slices(round_band)
        .get(example["modality"])
    )
    return leak is not None and leak.strongest.attack != example["attack"]


def _build_gallery(
    summary: RunSummary, round_band: RoundBand, is_weaker: bool, examples: list[dict]
) -> Gallery:
    example_rows = {
        modality: [
            ExampleRow(
                summary.get_configuration(name).label,
                attack,
                [_build_card(example) for example in ranked],
            )
            for (name, attack), ranked in group_by(
                modality_examples, lambda e: (e["configuration"], e["attack"])
            ).items()
        ]
        for modality, modality_examples in group_by(examples, lambda e: e["modality"]).items()
    }
    title = (
        f"{capitalize_first(format_round_band(*round_band))}: "
        f"{'weaker attacks' if is_weaker else 'strongest attack'}"
    )
    return Gallery(title, round_band == summary.headline and not is_weaker, example_rows)


def _build_card(example: dict) -> dict[str, Any]:
    metric = example["metric"]
    caption = (
        f"{format_score(float(example['value']), metric)}, baseline "
        f"{format_number(float(example['baseline']), metric)}{', probe' * bool(example['probe'])}"
    )
    caption = caption if metric else "not scored, for want of the true records"
    return (
        example
        | {"caption": caption}
        | (_build_signal_plot(example) if example["kind"] == "lines" else {})
    )


def _build_signal_plot(example: dict) -> dict[str, Any]:
    """SVG polyline points, one row for each channel, scaled to the original's range."""
    first = example.get("original", example["reconstruction"])
    original = np.array(first, float)[:_MAX_CHANNELS]
    scale = 1.1 * np.maximum(np.abs(original).max(1, keepdims=True), 1)
    channel_centres = np.arange(len(original))[:, None] + 0.5

    def format_points(key: str) -> list[str]:
        values = np.nan_to_num(np.array(example[key], float)[:_MAX_CHANNELS] / scale).clip(-1, 1)
        heights = np.rint(_CHANNEL_HEIGHT * (channel_centres - values / 2)).astype(int)
        return [" ".join(f"{x},{y}" for x, y in enumerate(channel)) for channel in heights.tolist()]

    return {
        "box": f"0 0 {max(1, original.shape[1] - 1)} {_CHANNEL_HEIGHT * len(original)}",
        "paths": {
            key: format_points(key)
            for key in ("blind_guess", "original", "reconstruction")
            if key in example
        },
        "channels": f"; first {len(original)} channels" * (len(first) > len(original)),
    }
