"""Per-client state across rounds. Beyond `MAX_BYTES_IN_MEMORY` it spills to disk."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

StateKey = tuple[int, str]
"""A client index, and the name of the component that owns the state."""
TensorDict = dict[str, Tensor]

MAX_BYTES_IN_MEMORY = 2**27


class _Spool:
    """An anonymous temporary file, which cannot outlive its process."""

    def __init__(self, directory: Path | None) -> None:
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self.free_offsets: dict[int, list[int]] = defaultdict(list)
        self.end = 0
        weakref.finalize(self, self.file.close)

    def write_state(self, state: TensorDict) -> Callable[[], TensorDict]:
        """Return a reader. Its file offset is reused once the reader is garbage-collected."""
        content = save(_clone_tensors(state))
        free_offsets = self.free_offsets[len(content)]
        offset = free_offsets.pop() if free_offsets else self.end
        self.end = max(self.end, offset + len(content))
        self.file.seek(offset)
        self.file.write(content)
        reader = partial(self._read_state, offset, len(content))
        weakref.finalize(reader, free_offsets.append, offset)
        return reader

    def _read_state(self, offset: int, size: int) -> TensorDict:
        self.file.seek(offset)
        return load(self.file.read(size))


@dataclass(frozen=True, eq=False)
class ClientStates(Mapping[StateKey, TensorDict]):
    """Immutable: `|` returns a new mapping, so probes can branch from any round."""

    directory: Path | None = None
    """Where to spill. The system's temporary directory is often memory-backed."""
    entries: dict[StateKey, TensorDict | Callable[[], TensorDict]] = field(default_factory=dict)
    bytes_in_memory: int = 0
    spool: _Spool | None = None

    def __getitem__(self, state_key: StateKey) -> TensorDict:
        entry = self.entries[state_key]
        return entry() if callable(entry) else entry

    def __iter__(self) -> Iterator[StateKey]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __or__(self, changes: Mapping[StateKey, TensorDict]) -> ClientStates:
        changes = {
            state_key: state
            for state_key, state in changes.items()
            if state or state_key in self.entries
        }
        if not changes:
            return self
        entries, byte_count, spool = dict(self.entries), self.bytes_in_memory, self.spool
        for state_key, state in changes.items():
            previous = entries.get(state_key, {})
            byte_count -= 0 if callable(previous) else _count_bytes(previous)
            if byte_count + _count_bytes(state) <= MAX_BYTES_IN_MEMORY:
                entries[state_key], byte_count = state, byte_count + _count_bytes(state)
            else:
                spool = spool or _Spool(self.directory)
                entries[state_key] = spool.write_state(state)
        return replace(self, entries=entries, bytes_in_memory=byte_count, spool=spool)

    def save(self, stem: Path) -> None:
        """Write in shards, so that at most one is in memory at a time."""
        tensors: TensorDict = {}
        byte_count = 0
        for number, ((client, part), state) in enumerate(self.items(), 1):
            tensors |= {f"{client}/{part}/{name}": value for name, value in state.items()}
            byte_count += _count_bytes(state)
            if byte_count > MAX_BYTES_IN_MEMORY or number == len(self):
                save_file(_clone_tensors(tensors), stem.with_name(f"{stem.name}.clients-{number}"))
                tensors, byte_count = {}, 0

    @classmethod
    def open(cls, stem: Path) -> ClientStates:
        entries: dict[StateKey, TensorDict | Callable[[], TensorDict]] = {}
        for path in sorted(stem.parent.glob(f"{stem.name}.clients-*")):
            keys: dict[StateKey, dict[str, str]] = defaultdict(dict)
            with safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    client, part, name = key.split("/", 2)
                    keys[int(client), part][name] = key
            entries |= {
                state_key: partial(_read_saved, path, tensor_keys)
                for state_key, tensor_keys in keys.items()
            }
        return cls(stem.parent.parent, entries)


def _read_saved(path: Path, keys: dict[str, str]) -> TensorDict:
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(key).clone() for name, key in keys.items()}


def _clone_tensors(tensors: TensorDict) -> TensorDict:
    """safetensors refuses tensors that share memory."""
    return {name: value.contiguous().clone() for name, value in tensors.items()}


def _count_bytes(state: TensorDict) -> int:
    # A view keeps all of its base alive.
    return sum(value.untyped_storage().nbytes() for value in state.values())
