"""A hash of an object's state and code that is the same in every process.

A pickle is not: it holds random class IDs, file names, line numbers and the order of sets.
"""

import hashlib
import sys
import sysconfig
from io import BytesIO
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from fedmm_audit.cache import compute_digest, file_digest

_CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable"),
    *("co_argcount", "co_kwonlyargcount", "co_flags"),
)
_FUNCTION_FIELDS = ("__globals__", "__closure__", "__defaults__", "__kwdefaults__")
_VOLATILE_CLASS_FIELDS = ("__firstlineno__", "__slotnames__")


def compute_object_digest(value: object) -> str:
    """Code that is pickled by reference is covered by its file, and by all local modules' files."""
    pickler = _CanonicalPickler(buffer := BytesIO())
    pickler.dump(value)
    modules = [*map(sys.modules.get, pickler.module_names), *list_local_modules()]
    files = {file for module in modules if (file := _get_source_file(module))}
    # The script's code is pickled by value, so an edit to its settings keeps the cache.
    files -= {_get_source_file(sys.modules["__main__"])}
    state_digest = hashlib.sha256(buffer.getbuffer()).hexdigest()
    return compute_digest(state_digest, sorted(map(file_digest, files)))


def compute_tensor_digest(tensor: Tensor) -> str:
    data = tensor.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
    return compute_digest(str(tensor.dtype), tensor.shape, hashlib.sha256(data).hexdigest())


def list_local_modules() -> list[ModuleType]:
    """Imported modules that are neither installed, nor in the standard library, nor ours."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] != "fedmm_audit"
        and (file := _get_source_file(module))
        and not {"site-packages", "dist-packages"} & set(file.parts)
        and not file.is_relative_to(sysconfig.get_path("stdlib"))
    ]


def _get_source_file(module: object) -> Path | None:
    source = getattr(module, "__dict__", {}).get("__file__")
    return Path(source) if isinstance(source, str) and Path(source).is_file() else None


class _CanonicalPickler(cloudpickle.Pickler):
    """Its output is only hashed, and cannot be loaded."""

    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.module_names: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # A new object, since equal strings are not always identical.
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        return compute_tensor_digest(value) if type(value) is Tensor else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return tuple, tuple(getattr(value, field) for field in _CODE_FIELDS)
        reduction = super().reducer_override(value)
        if reduction is NotImplemented or len(reduction) == 2:
            if isinstance(value, type | FunctionType):
                self.module_names.add(value.__module__)
            return reduction
        _, arguments, (attributes, slots), *_ = reduction
        if isinstance(value, FunctionType):
            return tuple, (value.__code__,), (attributes, [slots[f] for f in _FUNCTION_FIELDS])
        kept = {k: v for k, v in attributes.items() if k not in _VOLATILE_CLASS_FIELDS}
        # The last two arguments are the class's random ID and a placeholder.
        return tuple, arguments[:-2], kept
