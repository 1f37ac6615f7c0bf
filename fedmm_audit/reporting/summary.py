"""A stored run indexed by configuration: the input of all findings, tables and figures."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan
from typing import Any

from fedmm_audit.config.variants import UNDEFENDED
from fedmm_audit.config.victims import band_limits
from fedmm_audit.data.records import REGRESSION_METRIC
from fedmm_audit.printable import printable
from fedmm_audit.reporting.formatting import format_list
from fedmm_audit.reporting.run import ALL_CLIENTS, RESULT_COLUMNS, WORST_CASE_ROUND, Run
from fedmm_audit.reporting.slices import (
    DIVERGED,
    LEAK,
    NOT_BROKEN,
    UNDECIDED,
    UNTESTED,
    VIOLATED,
    RoundBand,
    Row,
    Slice,
    combine_verdicts,
    filter_by_verdict,
    get_round_band,
)
from fedmm_audit.scoring.costs import get_metric_sign


def group_by[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    """Group `items` by `key`, in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def get_round_band_sort_key(round_band: RoundBand) -> tuple:
    return (
        round_band[0] == WORST_CASE_ROUND,
        round_band[0],
        () if round_band[1] == ALL_CLIENTS else band_limits(round_band[1]),
    )


@dataclass(frozen=True, eq=False)
class Configuration:
    """One variant at one combination of its swept values."""

    number: int
    name: str
    label: str
    """The display name."""
    variant: str
    swept: dict[str, Any]
    control: str
    settings: dict[str, Any]
    tuned: dict[str, float]
    data: dict[str, Any]
    diverged_at: list[int]
    """The round of divergence, for each seed that diverged."""
    costs: list[Row]
    slices: list[Slice]
    audits: list[Row]
    """Rows of the empirical audit of epsilon."""
    refused_rounds: int
    """How often clients aborted a round because they had been sent different models."""
    isolating_attacks: frozenset[str]
    """The labels of attacks that isolate one client's update from an aggregate."""
    subsets: bool
    """Whether clients were made to train on fewer records than they hold."""
    screening: dict[str, int] | None
    """The counts of `uploads`, `outliers` and `absent_clients`, if uploads were screened."""
    unseeded_defenses: list[str]

    @property
    def metric(self) -> str:
        return self.data["metric"]

    @property
    def task(self) -> tuple:
        """Scores can be compared only within one task."""
        return self.metric, *self.data["classes"]

    @property
    def utility(self) -> Row | None:
        return self.get_cost(self.metric)

    @property
    def has_one_class(self) -> bool:
        return len(self.data["classes"]) == 1 and self.metric != REGRESSION_METRIC

    @property
    def is_useless(self) -> bool:
        """Whether the model scores no better than one that ignores its input."""
        row = self.utility
        if row is None or self.has_one_class:
            return False
        return get_metric_sign(self.metric) * (row.value - row.baseline) <= 0

    @property
    def defended(self) -> bool:
        return self.control != self.name

    @property
    def is_aggregated(self) -> bool:
        stack = [defense["name"] for defense in self.settings["defense"]]
        return "secagg" in stack or self.settings["observer"] == "aggregate"

    @property
    def family(self) -> str:
        """The defense type, regardless of its parameters."""
        parts = [
            f"{defense['name']} (noise: {defense['noise']})"
            if "noise" in defense
            else defense["name"]
            for defense in self.settings["defense"]
        ]
        if self.settings["observer"] in ("aggregate", "model"):
            parts.append(f"observer {self.settings['observer']}")
        return printable(" + ".join(parts)) or "no defense"

    @property
    def epsilons(self) -> list[Row]:
        return [row for row in self.costs if row.metric == "epsilon"]

    @property
    def violations(self) -> list[Row]:
        return [row for row in self.audits if row.verdict == VIOLATED]

    @property
    def verdict(self) -> str:
        return LEAK if self.violations else self.get_verdict(self.slices)

    def get_verdict(self, slices: list[Slice]) -> str:
        verdict = combine_verdicts(slices)
        return DIVERGED if verdict != LEAK and self.diverged_at else verdict

    def is_scored_on_cohort(self, leak: Slice) -> bool:
        """An aggregate reveals which tokens and labels occur, but not which client has them."""
        pooled = leak.metric in ("token_f1", "label_overlap") and not leak.is_inference
        return self.is_aggregated and pooled and leak.strongest.attack not in self.isolating_attacks

    def is_frozen(self, modality: str) -> bool:
        """Whether the input is frozen features, so that only those can be reconstructed."""
        return any(
            m["name"] == modality and m["form"] in ("vector", "sequence") and not m.get("columns")
            for m in self.data["modalities"]
        )

    def get_cost(self, metric: str) -> Row | None:
        """The cost row of `metric`, or None if it is absent or NaN."""
        return next((r for r in self.costs if r.metric == metric and not isnan(r.value)), None)

    def group_by_modality(self) -> dict[str, list[Slice]]:
        return group_by(self.slices, lambda leak: leak.modality)

    def get_headline_slices(self, round_band: RoundBand | None) -> dict[str, Slice]:
        """Each modality's slice of its primary metric, if it was tested at `round_band`."""
        return {
            leak.modality: leak
            for leak in self.slices
            if (leak.round_band == round_band or leak.is_inference)
            and leak.is_headline
            and leak.rows
        }


@dataclass(frozen=True)
class RunSummary:
    run: Run
    configurations: list[Configuration]
    headline: RoundBand | None
    """The earliest round and smallest band among those at which the most variants were attacked."""

    @property
    def attacked(self) -> bool:
        return any(config.slices for config in self.configurations)

    @property
    def defended(self) -> list[Configuration]:
        return [config for config in self.configurations if config.defended]

    @cached_property
    def reconstruction(self) -> RunSummary:
        """This summary without membership inference, attribute inference and audits."""
        kept = [
            replace(config, slices=[s for s in config.slices if not s.is_inference], audits=[])
            for config in self.configurations
        ]
        return replace(self, configurations=kept)

    def get_configuration(self, name: str) -> Configuration:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, Configuration]:
        return {config.name: config for config in self.configurations}

    def group_by_task(self) -> list[list[Configuration]]:
        return list(group_by(self.configurations, lambda config: config.task).values())

    def select_main_leaks(self, config: Configuration) -> list[Slice]:
        """The main leak of each modality that leaks."""
        return list(filter(None, map(self.select_main_leak, config.group_by_modality().values())))

    def select_main_leak(self, slices: list[Slice]) -> Slice | None:
        """The leak to report: large before small, then the headline metric, round and band."""
        return max(
            filter_by_verdict(slices, LEAK),
            key=lambda leak: (
                not leak.is_small,
                leak.is_headline,
                leak.round_band == self.headline,
                leak.metric != "worst_client_auc",
                leak.strongest.gain / leak.margin,
            ),
            default=None,
        )


def summarize_run(run: Run) -> RunSummary:
    rows = group_by(
        run.results[RESULT_COLUMNS].itertuples(index=False), lambda row: row.configuration
    )
    variants = run.metadata["variants"]
    labels = {variant["configuration"] for variant in variants}
    if rows.keys() != labels or any(variant["control"] not in labels for variant in variants):
        raise ValueError("results.csv and run.json name different variants")
    isolating_attacks = frozenset(a["label"] for a in run.attacks if a["silences_cohort"])
    configurations = [
        _build_configuration(
            number,
            variant,
            run.metadata["data"][variant["data"]],
            rows[variant["configuration"]],
            isolating_attacks,
        )
        for number, variant in enumerate(variants, 1)
    ]
    tested = Counter(
        round_band
        for config in configurations
        for round_band in {
            s.round_band
            for s in config.slices
            if s.rows and not (s.is_inference or s.is_worst_case)
        }
    )
    headline = min(
        tested,
        key=lambda round_band: (-tested[round_band], get_round_band_sort_key(round_band)),
        default=None,
    )
    return RunSummary(run, configurations, headline)


def _build_configuration(
    number: int,
    variant_metadata: dict,
    data: dict,
    rows: list[Row],
    isolating_attacks: frozenset[str],
) -> Configuration:
    attacked = [row for row in rows if isinstance(row.attack, str)]
    attacks = group_by(
        (row for row in attacked if isinstance(row.modality, str)),
        lambda row: (get_round_band(row), row.modality, row.metric),
    )
    verdicts = {row.verdict for group in attacks.values() for row in group}
    if unknown := verdicts - {LEAK, NOT_BROKEN, UNDECIDED, UNTESTED}:
        raise ValueError(f"results.csv has the unknown verdict {unknown.pop()!r}")
    slices = [
        Slice(*key, [row for row in group if row.verdict != UNTESTED])
        for key, group in attacks.items()
    ]
    return Configuration(
        number=number,
        name=variant_metadata["configuration"],
        label=_format_label(variant_metadata["variant"], variant_metadata["swept"]),
        variant=variant_metadata["variant"],
        swept=variant_metadata["swept"],
        control=variant_metadata["control"],
        settings=variant_metadata["settings"],
        tuned=variant_metadata["tuned"],
        data=data,
        diverged_at=[
            training["diverged_at"]
            for training in variant_metadata["trainings"]
            if training["diverged_at"]
        ],
        costs=[row for row in rows if not isinstance(row.attack, str)],
        slices=sorted(
            slices,
            key=lambda leak: (not leak.is_inference, get_round_band_sort_key(leak.round_band)),
        ),
        audits=[row for row in attacked if not isinstance(row.modality, str)],
        refused_rounds=variant_metadata["refused_rounds"],
        isolating_attacks=isolating_attacks,
        subsets=variant_metadata["subsets"],
        screening=variant_metadata["screening"],
        unseeded_defenses=variant_metadata["unseeded_defenses"],
    )


def format_names(configurations: list[Configuration], max_items: int = 4) -> str:
    """Format as an English list, with a sweep of one key as `pruning (ratio 0.7 and 0.9)`."""
    labels = []
    for (variant, *keys), group in group_by(
        configurations, lambda c: (c.variant, *c.swept)
    ).items():
        # In a sentence, a bare "none" would read as "no variant".
        name = "the base set-up" if variant == UNDEFENDED else variant
        if len(keys) == 1:
            values = format_list((config.swept[keys[0]] for config in group), max_items=6)
            labels.append(_format_label(name, {keys[0]: values}))
        elif variant == UNDEFENDED:
            labels += [
                _format_label(name, config.swept) + f" ({UNDEFENDED})" * (not keys)
                for config in group
            ]
        else:
            labels += [config.label for config in group]
    return format_list(labels, max_items)


def _format_label(variant: str, swept: dict[str, Any]) -> str:
    """`pruning (ratio 0.9)`: each key's last component, unless two keys share it."""
    suffixes = [key.removesuffix(".name").rpartition(".")[2] for key in swept]
    values = ", ".join(
        f"{suffix if suffixes.count(suffix) == 1 else key} {value}"
        for suffix, (key, value) in zip(suffixes, swept.items(), strict=True)
    )
    return printable(f"{variant} ({values})" if values else variant)
