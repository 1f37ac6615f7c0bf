"""Merging of raw settings, before validation."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from fedmm_audit.errors import InputError, suggest

Raw = dict[str, Any]

MAX_DEPTH = 16
_COMPONENT_KEYS = ("data", "partition", "defense", "aggregator", "poisoning", "speech")
_ALTERNATIVES = {"epsilon": "noise_multiplier", "noise_multiplier": "epsilon"}


def to_builtin_types(value: Any) -> Any:
    """A copy of Python values as YAML would hold them."""
    if isinstance(value, Mapping):
        return {str(key): to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [to_builtin_types(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value


def as_component(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def is_sweep(value: Any) -> bool:
    return isinstance(value, dict) and "sweep" in value


def merge_settings(base: Raw, changes: Raw) -> Raw:
    """Mappings merge. Lists, `variants` and parts that get another name are replaced whole."""
    replaced = {
        _ALTERNATIVES[key] for key in changes if key in _ALTERNATIVES and changes[key] is not None
    }
    merged = {key: value for key, value in base.items() if key not in replaced}
    for key, new in changes.items():
        old: Any = merged.get(key)
        if key in _COMPONENT_KEYS:
            old, new = as_component(old), as_component(new)
        mergeable = isinstance(old, dict) and isinstance(new, dict) and key != "variants"
        if mergeable and not (is_sweep(old) or is_sweep(new) or _is_renamed(key, old, new)):
            new = merge_settings(old, new)
        merged[key] = new
    return merged


def _is_renamed(key: str, old: Any, new: Any) -> bool:
    # Options of `data` apply to any dataset, so they outlast a change of its name.
    return key != "data" and "name" in old and new.get("name", old["name"]) != old["name"]


def apply_dotted(base: Raw, changes: Mapping[str, Any]) -> Raw:
    """Set values by keys such as `train.rounds`, the shallowest first."""
    for key in sorted(changes, key=lambda key: key.count(".")):
        if key.count(".") > MAX_DEPTH:
            raise InputError(f"{key[:60]}...: a key may have at most {MAX_DEPTH} levels.")
        base = _assign_path(base, key.split("."), to_builtin_types(changes[key]), key)
    return base


def _assign_path(node: Any, path: list[str], value: Any, key: str) -> Any:
    step, *rest = path
    if isinstance(node, list):
        names = [_name_in_list(item) for item in node]
        if step not in names or not rest:
            raise InputError(
                f"{key}: name an item of the list and its setting. {suggest(step, names)}"
            )
        pairs = zip(node, names, strict=True)
        return [
            _assign_path(item, rest, value, key) if name == step else item for item, name in pairs
        ]
    node = as_component(node) if node is not None else {}
    if not isinstance(node, dict):
        raise InputError(f"{key}: {node!r} is a single value, and has no setting {step!r}.")
    if not rest:
        return merge_settings(node, {step: value})
    return node | {step: _assign_path(node.get(step), rest, value, key)}


def _name_in_list(item: Any) -> str:
    part = as_component(item)
    return str(part.get("label") or part.get("name")) if isinstance(part, dict) else str(item)
