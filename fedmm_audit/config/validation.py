"""Validation whose errors name the value and the nearest valid choice."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from fedmm_audit.config.merging import is_sweep
from fedmm_audit.errors import InputError, suggest

_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def validate_settings[Model: BaseModel](model: type[Model], raw: Any, *prefix: str) -> Model:
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        lines = dict.fromkeys(_format_error(model, details, prefix) for details in error.errors())
        raise InputError("\n".join(lines)) from None


def _format_error(
    model: type[BaseModel], details: Mapping[str, Any], prefix: tuple[str, ...]
) -> str:
    location, value, context = details["loc"], details["input"], details.get("ctx", {})
    key = ".".join(str(step) for step in (*prefix, *location) if step != "[key]")
    owner = _model_at(model, location[:-1])
    if details["type"] == "extra_forbidden":
        return f"{key} is not a setting. {suggest(location[-1], owner.model_fields)}"
    if details["type"] == "missing":
        return f"{key} needs a value."
    if is_sweep(value):
        return f"{key}: a sweep works only inside `variants`."
    if details["type"] == "literal_error":
        choices = re.findall("'(.*?)'", context["expected"])
        return f"{key}={value!r} is not known. {suggest(value, choices)}"
    if limit := next((name for name in _LIMITS if name in context), None):
        reason = f"it must be {_LIMITS[limit]} {context[limit]:g}"
    else:
        reason = details["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    if not location:
        return f"{key}: {reason}."
    field = owner.model_fields.get(location[-1])
    has_example = field is not None and isinstance(field.default, int | float | str)
    example = f" The default is {field.default!r}." if field and has_example else ""
    return f"{key}={value!r} is not valid: {reason}.{example}"


def _model_at(model: type[BaseModel], location: tuple) -> type[BaseModel]:
    for step in location:
        field = model.model_fields.get(step)
        kinds = (field.annotation, *getattr(field.annotation, "__args__", ())) if field else ()
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        model = inner[0] if inner else model
    return model
