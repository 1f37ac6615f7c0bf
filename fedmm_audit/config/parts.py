"""From the name of a defense or an attack to its validated settings."""

from typing import Any

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.attacks import BuiltInAttack
from fedmm_audit.config.base import ComponentConfig
from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import BuiltInDefense
from fedmm_audit.config.merging import Raw, as_component, is_sweep, merge_settings
from fedmm_audit.config.plugins import is_plugin, load_plugin
from fedmm_audit.config.presets import Kind, find_presets, read_yaml
from fedmm_audit.config.registry import BuiltIn
from fedmm_audit.config.validation import validate_settings
from fedmm_audit.errors import InputError, suggest


def as_component_list(value: Any) -> list[Any]:
    """Normalize a stack, one component or None to a list of components."""
    items = value if isinstance(value, list) else [value]
    return [
        as_component(item) for item in items if as_component(item) not in (None, {"name": "none"})
    ]


def with_presets(kind: Kind, value: Any) -> Any:
    """Expand the presets named by a component, a list of components or a sweep over them."""
    if isinstance(value, list):
        return [with_presets(kind, item) for item in value]
    if is_sweep(value):
        return value | {"sweep": with_presets(kind, value["sweep"])}
    part, files = as_component(value), find_presets(kind)
    # Each file is used once, so a preset can build on the shipped one of its own name.
    while isinstance(part, dict) and files.get(str(part.get("name"))):
        preset = read_yaml(files[part["name"]].pop(0))
        part = merge_settings(preset, part | {"name": preset.get("name", part["name"])})
    return part


def resolve_defenses(value: Any) -> tuple[ComponentConfig, ...]:
    stack = []
    for part in as_component_list(with_presets("defenses", value)):
        settings = _find_class(_get_name("defense", part, BuiltInDefense), BuiltInDefense, Defense)
        stack.append(validate_settings(settings, part, "defense"))
    return tuple(stack)


def resolve_attacks(value: Any) -> tuple[Attack, ...]:
    attacks = []
    for part in as_component_list(value):
        label = _get_name("attacks", part, BuiltInAttack)
        part = with_presets("attacks", {"label": label} | part)
        settings = _find_class(str(part["name"]), BuiltInAttack, Attack)
        attacks.append(validate_settings(settings, part, "attacks", label))
    labels = [attack.label for attack in attacks]
    if repeated := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"attacks has {repeated[0]!r} twice. Give one of them a `label`.")
    return tuple(attacks)


def _get_name(key: str, part: Raw, built_in: type[BuiltIn]) -> str:
    if isinstance(part, dict) and isinstance(part.get("name"), str):
        return part["name"]
    classes = built_in.get_classes()
    keys = set(part) if isinstance(part, dict) else set()
    matching = [
        name for name, settings in classes.items() if keys and keys <= set(settings.model_fields)
    ]
    if len(matching) == 1:
        validate_settings(classes[matching[0]], part, key)
    raise InputError(
        f"{key}={part!r} needs a name, such as {key}={(matching or list(classes))[0]}."
    )


def _find_class(name: str, built_in: type[BuiltIn], interface: type) -> Any:
    if is_plugin(name):
        return load_plugin(name, interface)
    if name not in (classes := built_in.get_classes()):
        hint = suggest(name, {*classes, *find_presets(built_in.kind)})
        raise InputError(f"There is no {built_in.kind.removesuffix('s')} {name!r}. {hint}")
    return classes[name]
