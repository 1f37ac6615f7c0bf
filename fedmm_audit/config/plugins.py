"""Loading of users' classes, named as `module:attribute`."""

import inspect
import sys
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any

from fedmm_audit.cache import file_digest
from fedmm_audit.errors import InputError, suggest

_imported: dict[str, tuple[Path, str]] = {}


def is_plugin(name: str) -> bool:
    return ":" in name


def load_plugin(name: str, base: type) -> Any:
    """Import a subclass of `base`, looking in the working directory first."""
    module_name, _, attribute = name.partition(":")
    try:
        module = _import_current(module_name)
    except Exception as error:
        raise InputError(f"Cannot import {name!r}: {type(error).__name__}: {error}") from error
    if not hasattr(module, attribute):
        classes = [key for key, value in vars(module).items() if inspect.isclass(value)]
        raise InputError(f"{module_name} has no {attribute!r}. {suggest(attribute, classes)}")
    plugin = getattr(module, attribute)
    if not (inspect.isclass(plugin) and issubclass(plugin, base)):
        raise InputError(f"{name!r} must be a subclass of fedmm_audit.{base.__name__}.")
    return plugin


def _import_current(name: str) -> ModuleType:
    """A notebook or a test suite outlives edits to a file, and changes of the working directory."""
    if sys.path[0] != str(Path.cwd()):
        sys.path.insert(0, str(Path.cwd()))
    file = Path.cwd().joinpath(*name.split(".")).with_suffix(".py")
    if file.is_file():
        version = (file, file_digest(file))
        if _imported.setdefault(name, version) != version:
            _imported[name] = version
            sys.modules.pop(name, None)
            invalidate_caches()
    return import_module(name)


def plugin_files(names: list[str]) -> list[Path]:
    """The named plug-ins' source, and that of the working directory's imported modules."""
    named = {import_module(name.partition(":")[0]) for name in names if is_plugin(name)}
    if not named:
        return []
    files, working_directory = set(), Path.cwd()
    for name, module in list(sys.modules.items()):
        if not isinstance(source := getattr(module, "__dict__", {}).get("__file__"), str):
            continue
        file = Path(source)
        # Our own modules are hashed anyway, and which of them are imported varies.
        installed = "site-packages" in file.parts or name.partition(".")[0] == "fedmm_audit"
        if (
            module in named or (file.is_relative_to(working_directory) and not installed)
        ) and file.is_file():
            files.add(file)
    return sorted(files)
