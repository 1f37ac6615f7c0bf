"""Write docs/settings.md from the settings classes, their docstrings and the shipped presets,
and the table of limitations in docs/evidence.md.

python scripts/write_settings.py
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.attacks import BuiltInAttack
from fedmm_audit.config.base import ComponentConfig, Settings
from fedmm_audit.config.defenses import BuiltInDefense
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.parts import with_presets
from fedmm_audit.config.policy import Policy
from fedmm_audit.config.presets import Kind, find_presets
from fedmm_audit.config.scenario import Execution, Plan
from fedmm_audit.limitations import Cause
from fedmm_audit.reporting.formatting import capitalize_first

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
EVIDENCE_PAGE = PAGE.with_name("evidence.md")
OPENING = """\
# Settings

<!-- Made by `python scripts/write_settings.py`. Edit the docstrings in fedmm_audit/config. -->

Every key of a scenario's file, of the command line and of `audit()`'s overrides, other than
`extends` and `variants`, which [scenarios](scenarios.md#writing-one) explains. A dataset's preset
and the scenario replace some of these defaults; `--cfg` prints the result."""

_TYPES = {"integer": "whole number", "string": "text", "boolean": "true or false"}
_LIMITS = {
    "minimum": "from",
    "exclusiveMinimum": "above",
    "maximum": "up to",
    "exclusiveMaximum": "below",
    "multipleOf": "a multiple of",
}


def page() -> str:
    sections = [
        OPENING,
        "## The set-up",
        "A variant may change any of these.",
        *_tables(ExperimentConfig),
        "## The plan",
        *_tables(Plan),
        "## Where it runs",
        *_tables(Execution),
        "## Defenses",
        "Give one as `defense={name: NAME, KEY: VALUE}`, or as `defense=NAME defense.KEY=VALUE`.",
        *_parts("defenses", BuiltInDefense.get_classes()),
        "## Attacks",
        "List them in `attacks`. `attacks.NAME.KEY=VALUE` changes one that is listed.",
        _table(Attack, ["label"], {"Default": {}}),
        *_parts("attacks", BuiltInAttack.get_classes()),
        "## A gate's policy",
        *_tables(Policy),
    ]
    return "\n\n".join(sections) + "\n"


def _tables(settings: type[Settings], prefix: str = "") -> Iterator[str]:
    """Its own table, and then those of the settings inside it."""
    yield _table(settings, list(settings.model_fields), {"Default": {}}, prefix)
    for key, field in settings.model_fields.items():
        if inner := _inner(field.annotation):
            yield f"### `{prefix}{key}`"
            yield from _tables(inner, f"{prefix}{key}.")


def _parts(kind: Kind, classes: Mapping[str, type[ComponentConfig]]) -> Iterator[str]:
    """A table for each part, with a column of defaults for each of its names."""
    named = {name: with_presets(kind, name) for name in (*classes, *find_presets(kind))}
    for name, settings in classes.items():
        yield f"### `{name}`"
        yield _meaning(settings, "name")
        columns = {
            f"`{preset_name}`": preset
            for preset_name, preset in named.items()
            if preset["name"] == name
        }
        if keys := [key for key in settings.model_fields if key not in ("name", "label")]:
            yield _table(settings, keys, columns if len(columns) > 1 else {"Default": named[name]})


def _table(
    settings: type[Settings], keys: list[str], columns: dict[str, dict], prefix: str = ""
) -> str:
    schemas = settings.model_json_schema()["properties"]
    rows = [["Key", "Values", *columns, "Meaning"], ["---"] * (len(columns) + 3)]
    for key in keys:
        schema, field = schemas[key], settings.model_fields[key]
        values = _values(schema)
        defaults = [_default(preset.get(key, schema.get("default"))) for preset in columns.values()]
        if field.is_required():
            defaults = ["required"] * len(columns)
        if _inner(field.annotation):
            values = f"[below](#{prefix.replace('.', '')}{key})"
            defaults = ["" if field.default else default for default in defaults]
        rows.append([f"`{prefix}{key}`", values, *defaults, _meaning(settings, key)])
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in rows)


def _inner(annotation: Any) -> type[Settings] | None:
    """The class of a nested group of settings. Defenses and attacks have sections of their own."""
    for kind in (annotation, *get_args(annotation)):
        if (
            isinstance(kind, type)
            and issubclass(kind, Settings)
            and kind not in (ComponentConfig, Attack)
        ):
            return kind
    return None


def _values(schema: dict[str, Any]) -> str:
    if schema.get("anyOf") == [{"type": "integer"}, {"type": "number"}]:
        return "count or share"
    if "anyOf" in schema:
        return " or ".join(
            _values(option) for option in schema["anyOf"] if option.get("type") != "null"
        )
    if choices := schema.get("enum") or [schema[key] for key in schema if key == "const"]:
        return ", ".join(f"`{choice}`" for choice in choices)
    kind = schema.get("format") or schema.get("type", "name or mapping")
    if kind == "array":
        return f"list ({_values(schema.get('items', {}))})"
    if kind == "object":
        return "mapping"
    limits = [f"{words} {schema[key]:g}" for key, words in _LIMITS.items() if key in schema]
    return f"{_TYPES.get(kind, kind)} {', '.join(limits)}".strip()


def _default(value: Any) -> str:
    if value in (None, "", [], {}):
        return "none"
    return "`" + json.dumps(value, ensure_ascii=False).replace('"', "") + "`"


def _meaning(settings: type[Settings], key: str) -> str:
    if not (description := settings.model_fields[key].description):
        raise SystemExit(f"{settings.__name__}.{key} needs a docstring.")
    return " ".join(description.split())


def render_evidence_page() -> str:
    """With its closing table of limitations made anew."""
    text = EVIDENCE_PAGE.read_text(encoding="utf-8").partition("-->")[0]
    rows = (
        f"| `{cause}` | {capitalize_first(cause.description)} | {capitalize_first(cause.remedy)} |"
        for cause in Cause
    )
    return "\n".join([f"{text}-->", "", "| Code | Cause | Remedy |", "|---|---|---|", *rows, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    EVIDENCE_PAGE.write_text(render_evidence_page(), encoding="utf-8")
