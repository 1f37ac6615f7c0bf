"""A scenario: a base set-up, variants to compare, attacks and seeds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationInfo,
    field_validator,
)

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.base import Count, Settings
from fedmm_audit.config.compatibility import check_captured, check_threat
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.merging import (
    Raw,
    apply_dotted,
    as_component,
    merge_settings,
    to_builtin_types,
)
from fedmm_audit.config.parts import as_component_list, resolve_attacks, with_presets
from fedmm_audit.config.presets import SUFFIXES, find_presets, read_yaml
from fedmm_audit.config.validation import validate_settings
from fedmm_audit.config.variants import (
    PYTHON_DATASETS,
    UNDEFENDED,
    Variant,
    expand_variants,
    resolve_setup,
)
from fedmm_audit.config.victims import VictimSettings
from fedmm_audit.errors import InputError, suggest


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _check_cluster(address: str) -> str:
    # Ray's `auto` would join whichever cluster it finds.
    if not re.fullmatch(r"local|([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address):
        raise ValueError("it must be local, or the HOST:PORT of a Ray cluster's head")
    return address


Seeds = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_as_list), Field(min_length=1)]


class ReportSettings(Settings):
    examples: bool | None = None
    """Show records and their reconstructions. By default only for the shipped public samples."""


class TuneSettings(Settings):
    trials: Count = 9
    """How many trainings on auxiliary clients each variant gets."""
    rounds: Count | None = None
    """Rounds in each; by default as many as in the run."""


class Plan(Settings):
    """What all variants share."""

    title: str = "Audit"
    """The report's heading; by default the scenario file's name."""
    attacks: tuple[Attack, ...] = ()
    """What is run against every variant."""
    victims: VictimSettings = VictimSettings()
    """Whose uploads are attacked, and in which rounds."""
    seeds: Seeds = (0, 1, 2)
    """Each seed is one training of each variant."""
    tune: TuneSettings | None = None
    """Choose each variant's learning rate and clip on auxiliary data first."""
    report: ReportSettings = ReportSettings()
    """What the report may show."""


class Execution(Settings):
    """Where and how a run is computed. None of it changes a seed's results, but for the rounding
    of another type of device."""

    out: Path | None = None
    """The output directory; by default a new one under `reports/`."""
    cache: Path | None = None
    """Where data and finished jobs are kept; by default the user's cache directory."""
    gate: Path | None = None
    """A policy that the results are judged by."""
    workers: Count | None = None
    """How many processes work at once; by default one for each core, up to 8, and on a GPU at most
    one for each 4 GiB of its free memory."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where training and attacks compute; `auto` is CUDA where there is a GPU."""
    cluster: Annotated[str, AfterValidator(_check_cluster)] | None = None
    """Run the jobs with Ray: `local`, or the `HOST:PORT` of a cluster's head."""
    nodes: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    """The cluster's nodes that may be used, by name or address; by default all that are up."""

    @field_validator("nodes")
    @classmethod
    def _check_cluster_is_set(cls, nodes: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if nodes and info.data.get("cluster") in (None, "local"):
            raise ValueError("it needs cluster=HOST:PORT")
        return nodes


@dataclass(frozen=True)
class Scenario:
    plan: Plan
    variants: list[Variant]
    resolved: Raw
    """Settings that repeat the run, with every default and preset written out."""
    execution: Execution

    def with_twice_the_seeds(self) -> Scenario:
        seeds = self.plan.seeds
        more = [*seeds, *range(max(seeds) + 1, max(seeds) + 1 + len(seeds))]
        plan = self.plan.model_copy(update={"seeds": tuple(more)})
        return replace(self, plan=plan, resolved=self.resolved | {"seeds": more})


def load_scenario(
    source: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> Scenario:
    """Read and validate a scenario, with overrides by dotted key."""
    changes = dict(overrides or {})
    if isinstance(changes.get("attacks"), str):
        # As a list, so that `attacks.NAME.KEY` reaches it.
        changes["attacks"] = [changes["attacks"]]
    if isinstance(source, Mapping):
        raw = _extend_scenario(to_builtin_types(source), Plan().title, Path(), ())
    else:
        raw = _read_scenario(str(source), Path(), ())
    raw = apply_dotted(raw, changes)
    valid_keys = {
        *ExperimentConfig.model_fields,
        *Plan.model_fields,
        *Execution.model_fields,
        "variants",
    }
    for key in raw:
        if key not in valid_keys:
            raise InputError(f"{key} is not a setting. {suggest(key, valid_keys)}")

    def select_section(settings: type[Settings]) -> Raw:
        return {key: value for key, value in raw.items() if key in settings.model_fields}

    attacks = resolve_attacks(raw.get("attacks"))
    if any(attack.goal == "membership" for attack in attacks):
        raw["membership"] = raw.get("membership") or "record"
    setup = resolve_setup(_over_dataset_preset(select_section(ExperimentConfig)))
    base = setup.plain()
    if len(setup.defense) == 1:
        base["defense"] = base["defense"][0]
    plan = validate_settings(Plan, select_section(Plan) | {"attacks": attacks})
    changes = _variant_changes(raw.get("variants") or {}, bool(setup.defense))
    if setup.captured and setup.defense:
        changes[UNDEFENDED] |= {"captured": {"simulated": True}}
    variants = expand_variants(base, changes)
    _check_plan(plan, variants)
    resolved = plan.plain() | base | {"variants": changes}
    return Scenario(
        plan, variants, resolved, validate_settings(Execution, select_section(Execution))
    )


def _read_scenario(source: str, directory: Path, extending: tuple[Path, ...]) -> Raw:
    """A scenario's file, over those that it extends."""
    if source.lower().endswith(SUFFIXES):
        candidates = [(directory / Path(source).expanduser()).resolve()]
    elif not (candidates := find_presets("scenarios").get(source, [])):
        raise InputError(
            f"There is no scenario {source!r}. {suggest(source, find_presets('scenarios'))}"
        )
    path = next((path for path in candidates if path not in extending), None)
    if path is None:
        raise InputError(f"The scenario {source!r} extends itself.")
    return _extend_scenario(read_yaml(path), path.stem, path.parent, (*extending, path))


def _extend_scenario(content: Raw, title: str, directory: Path, extending: tuple[Path, ...]) -> Raw:
    parent = content.pop("extends", None)
    base = _read_scenario(str(parent), directory, extending) if parent else {}
    return apply_dotted(base | {"title": title}, content)


def _over_dataset_preset(raw: Raw) -> Raw:
    """Merge the scenario's settings over the dataset preset's defaults."""
    data = as_component(raw.get("data", {}))
    if not isinstance(data, dict):
        return raw
    name, files = data.get("name", "clipart"), find_presets("datasets")
    # Datasets that are passed as objects are already split.
    defaults: Raw = (
        {"data": {"dev_fraction": 0, "aux_fraction": 0}} if name == PYTHON_DATASETS else {}
    )
    for path in reversed(files.get(str(name), files["manifest"])):
        defaults = merge_settings(defaults, read_yaml(path))
    # A preset may be another name for a dataset or a manifest, with options.
    name = as_component(defaults.get("data", {})).get("name", name)
    return merge_settings(defaults, raw | {"data": data | {"name": name}})


def _variant_changes(variants: Any, base_is_defended: bool) -> dict[str, Raw]:
    if not isinstance(variants, dict) or not all(
        isinstance(v, dict | None) for v in variants.values()
    ):
        raise InputError("variants must map each label to its settings, as `label: {key: value}`.")
    changes: dict[str, Raw] = {
        label: apply_dotted({}, settings or {}) for label, settings in variants.items()
    }
    if as_component_list(changes.get(UNDEFENDED, {}).get("defense")):
        raise InputError(
            f"The variant {UNDEFENDED!r} is the undefended control. Choose another label."
        )
    changes = {UNDEFENDED: {}} | changes
    changes[UNDEFENDED] |= {"defense": []}
    if base_is_defended and all("defense" in settings for settings in changes.values()):
        changes.setdefault("defended", {})
    return {
        label: settings | {"defense": with_presets("defenses", settings["defense"])}
        if "defense" in settings
        else settings
        for label, settings in changes.items()
    }


def _check_plan(plan: Plan, variants: list[Variant]) -> None:
    if len(set(plan.seeds)) < len(plan.seeds):
        raise InputError(f"seeds={list(plan.seeds)} repeats a seed, which would narrow intervals.")
    for variant in variants:
        if variant.setup.captured:
            check_captured(variant.setup, plan.attacks, bool(plan.tune))
    for variant, attack in product(variants, plan.attacks):
        check_threat(attack, variant.setup)
        rounds = variant.setup.train.rounds
        if (
            attack.requirements.reads_uploads
            and (latest := plan.victims.round_numbers(rounds)[-1]) > rounds
        ):
            raise InputError(f"victims.rounds has round {latest}, but train.rounds is {rounds}.")
        if attack.goal == "membership" and not variant.setup.membership:
            raise InputError(
                f"The variant {variant.name!r} unsets membership, which {attack.label!r} needs."
            )
