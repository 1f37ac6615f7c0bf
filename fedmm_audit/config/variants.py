"""Expanding a scenario's variants and sweeps into the set-ups that are trained and compared."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from fedmm_audit.config.base import ComponentConfig, make_absolute
from fedmm_audit.config.compatibility import check_exchange, check_pretrained, check_speech
from fedmm_audit.config.data import MANIFEST_SUFFIXES, DataSettings
from fedmm_audit.config.defenses import BuiltInDefense, check_stack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.merging import Raw, is_sweep, merge_settings
from fedmm_audit.config.parts import resolve_defenses
from fedmm_audit.config.plugins import is_plugin, load_plugin
from fedmm_audit.config.presets import find_presets
from fedmm_audit.config.training import ARCHITECTURES, FUSIONS, PYTHON_MODULE
from fedmm_audit.config.validation import validate_settings
from fedmm_audit.errors import InputError, suggest

UNDEFENDED = "none"
DATA_FRAME = "DataFrame"
PYTHON_DATASETS = "PythonDatasets"
MAX_VARIANTS = 256


@dataclass(frozen=True)
class Variant:
    label: str
    swept: dict[str, Any]
    """The value of each swept key, by the name of its column."""
    setup: ExperimentConfig
    control: str = ""
    """The `name` of the variant that is this one's control."""

    @property
    def name(self) -> str:
        values = ", ".join(f"{key}={value}" for key, value in self.swept.items())
        return f"{self.label} [{values}]" if values else self.label


def resolve_setup(raw: Raw) -> ExperimentConfig:
    setup = validate_settings(
        ExperimentConfig, raw | {"defense": resolve_defenses(raw.get("defense"))}
    )
    check_stack(setup.defense, setup.train)
    check_speech(setup)
    check_pretrained(setup)
    check_exchange(setup)
    if setup.train.optimizer == "centralized" and (
        setup.poisoning or setup.train.aggregator.name != "mean"
    ):
        raise InputError("Centralized training has no clients to poison it, and none to aggregate.")
    for key, built_in_names in {"architecture": ARCHITECTURES, "fusion": FUSIONS}.items():
        if is_plugin(name := getattr(setup.model, key)):
            load_plugin(name, object)
        elif name not in built_in_names and (key, name) != ("architecture", PYTHON_MODULE):
            raise InputError(f"model.{key}={name!r} is not known. {suggest(name, built_in_names)}")
    if (saved := setup.model.checkpoint) and not saved.is_file():
        raise InputError(f"model.checkpoint={saved} is not a file.")
    return setup.model_copy(update={"data": _resolve_data_source(setup.data)})


def _resolve_data_source(data: DataSettings) -> DataSettings:
    built_in_names = find_presets("datasets").keys() - {"manifest"}
    if not data.is_manifest and data.name in built_in_names | {DATA_FRAME, PYTHON_DATASETS}:
        return data
    path = make_absolute(data.name)
    if not (data.is_manifest or (data.name and path.is_dir())):
        raise InputError(
            f"data={data.name!r} is no dataset, no directory, and no manifest's path "
            f"({', '.join(MANIFEST_SUFFIXES)}). {suggest(data.name, built_in_names)}"
        )
    return data.model_copy(update={"name": str(path)})


def expand_variants(base: Raw, variants: dict[str, Raw]) -> list[Variant]:
    """Each variant at each combination of its swept values."""
    sweeps = {label: list(_find_sweeps(changes, (), "")) for label, changes in variants.items()}
    count = sum(prod(len(values) for *_, values in axes) for axes in sweeps.values())
    if count > MAX_VARIANTS:
        raise InputError(f"The sweeps make {count:,} variants; the limit is {MAX_VARIANTS}.")
    expanded = []
    for label, axes in sweeps.items():
        for combination in product(*(values for *_, values in axes)):
            changes, swept = variants[label], {}
            for (path, column, _), value in zip(axes, combination, strict=True):
                changes, swept[column] = _replace_at_path(changes, path, value), _format_cell(value)
            try:
                expanded.append(Variant(label, swept, resolve_setup(merge_settings(base, changes))))
            except InputError as error:
                raise InputError(f"In variant {label!r}: {error}") from None
    names = [variant.name for variant in expanded]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The variant {repeated[0]} appears twice in a sweep.")
    return expanded


def with_controls(variants: list[Variant]) -> list[Variant]:
    """Name each variant's control, and add those that are not variants already."""
    result = list(variants)
    for position, variant in enumerate(variants):
        control_setup = variant.setup.without_defense()
        control = next(
            (other for other in (variant, *result) if other.setup == control_setup), None
        )
        if control is None:
            swept = {
                k: v
                for k, v in variant.swept.items()
                if k.split(".")[0] not in ("defense", "observer")
            }
            control = Variant(f"{variant.label} (undefended)", swept, control_setup)
            if any(other.name == control.name for other in result):
                # Tuning can give each swept defense a learning rate, and so a control, of its own.
                control = replace(control, swept=variant.swept)
            result.append(replace(control, control=control.name))
        result[position] = replace(variant, control=control.name)
    return result


def _find_sweeps(node: Any, path: tuple, column: str) -> Iterator[tuple[tuple, str, list]]:
    if is_sweep(node):
        if not path:
            raise InputError("A whole variant cannot be a sweep. Sweep one of its settings.")
        if len(node) > 1 or not isinstance(node["sweep"], list) or not node["sweep"]:
            raise InputError(f"{column}: a sweep is {{sweep: [a, b, ...]}}, not {node!r}.")
        yield path, column, node["sweep"]
    elif isinstance(node, dict):
        for key, value in node.items():
            yield from _find_sweeps(value, (*path, key), f"{column}.{key}".lstrip("."))
    elif isinstance(node, list):
        for position, item in enumerate(node):
            name = item.get("name", position) if isinstance(item, dict) else position
            yield from _find_sweeps(
                item, (*path, position), f"{column}.{name}" if len(node) > 1 else column
            )


def _replace_at_path(node: Any, path: tuple, value: Any) -> Any:
    if not path:
        return value
    copy = node.copy()
    copy[path[0]] = _replace_at_path(node[path[0]], path[1:], value)
    return copy


def _format_cell(value: Any) -> Any:
    """A swept value as one cell of a table."""
    if isinstance(value, dict):
        built_in = (
            BuiltInDefense.get_classes().get(str(value.get("name")), ComponentConfig).model_fields
        )
        chosen = {k: v for k, v in value.items() if k not in built_in or v != built_in[k].default}
        options = " ".join(f"{k}={_format_cell(v)}" for k, v in chosen.items() if k != "name")
        return f"{value.get('name', '')} {options}".strip()
    if isinstance(value, list):
        return " + ".join(str(_format_cell(item)) for item in value) or UNDEFENDED
    return UNDEFENDED if value is None else value
