"""An object as a small pickle for job arguments, and its tensors as one cache entry."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import cloudpickle
import torch
from torch import Tensor

from fedmm_audit.cache import Cache, compute_digest
from fedmm_audit.objects.fingerprint import (
    compute_object_digest,
    compute_tensor_digest,
    list_local_modules,
)

_TENSORS_FILE = "tensors.pt"


@dataclass(frozen=True)
class StoredObject:
    """The cache holds no code, so nothing in it is ever executed."""

    digest: str
    tensors_file: Path
    pickled: bytes = field(repr=False)

    @classmethod
    def from_object(cls, value: object, cache: Cache) -> Self:
        pickler = _TensorPickler(buffer := BytesIO())
        with _pickle_unimportable_modules_by_value():
            pickler.dump(value)
            digest = compute_object_digest(value)
        return cls(digest, store_tensors(pickler.tensors, cache), buffer.getvalue())

    def load_copy(self) -> Any:
        """Each copy maps the file copy-on-write. Tensors that are never written, such as frozen
        weights, therefore occupy memory once for all copies in all workers."""
        tensors = torch.load(self.tensors_file, weights_only=True, mmap=True)
        unpickler = pickle.Unpickler(BytesIO(self.pickled))
        unpickler.persistent_load = tensors.__getitem__  # type: ignore[method-assign]
        return unpickler.load()


def store_tensors(tensors: dict[str, Tensor], cache: Cache, name: str = _TENSORS_FILE) -> Path:
    def write_entry(directory: Path) -> None:
        torch.save({key: value.detach().cpu() for key, value in tensors.items()}, directory / name)

    digests = {key: compute_tensor_digest(value) for key, value in tensors.items()}
    return cache.get_or_build("tensors", compute_digest(name, digests), write_entry) / name


class _TensorPickler(cloudpickle.Pickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[int, str] = {}

    def persistent_id(self, value: Any) -> str | None:
        """A `Parameter` reduces to a plain tensor, and so keeps its class and its ties."""
        if type(value) is not Tensor:
            return None
        key = self._keys.setdefault(id(value), str(len(self._keys)))
        self.tensors[key] = value
        return key


@contextmanager
def _pickle_unimportable_modules_by_value() -> Iterator[None]:
    """`runpy` and pytest load files under names that a worker cannot import."""
    with ExitStack() as stack:
        for module in dict.fromkeys(list_local_modules()):
            package = module.__name__.partition(".")[0]
            if sys.modules.get(module.__name__) is module and not any(
                finder.find_spec(package, None) for finder in sys.meta_path
            ):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
