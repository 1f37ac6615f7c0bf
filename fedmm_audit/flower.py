"""A mod for Flower's `ClientApp` that saves each training round for `captured_update`."""

import warnings
from collections.abc import Callable, Collection
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from flwr.app import Context, Message
    from flwr.clientapp.typing import ClientAppCallable, Mod


def get_partition_id(context: Context) -> object:
    return context.node_config.get("partition-id", context.node_id)


def make_capture_mod(
    directory: str | Path,
    *,
    get_client_name: Callable[[Context], object] = get_partition_id,
    rounds: Collection[int] | None = None,
    record_key: str | None = None,
) -> Mod:
    """Return a mod that writes `directory/round-N/CLIENT.before.npz` and `CLIENT.after.npz`.

    List it first in `mods`, so that it sees each reply after all other mods have changed it.
    `get_client_name` must return the client's name in the manifest. `rounds` limits the server
    rounds that are saved. `record_key` selects among several `ArrayRecord`s in a message.
    """
    root = Path(directory).absolute()

    def capture_round(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if message.metadata.message_type.partition(".")[0] != "train":
            return call_next(message, context)
        client = str(get_client_name(context))
        if not client or Path(client).name != client:
            raise ValueError(f"get_client_name returned {client!r}, which is not a file name.")
        round_number = _get_server_round(message) or _find_unused_round(root, client)
        if rounds is not None and round_number not in rounds:
            return call_next(message, context)
        # Later mods and the app may consume or overwrite the message's arrays.
        before = _read_arrays(message, record_key)
        reply = call_next(message, context)
        if reply.has_error() or not before:
            return reply
        if not (after := _read_arrays(reply, record_key)):
            warnings.warn(
                f"The reply of client {client!r} in round {round_number} has no arrays, as under "
                "secure aggregation, so nothing was captured.",
                stacklevel=2,
            )
            return reply
        for stage, arrays in (("before", before), ("after", after)):
            _save_arrays(_build_path(root, round_number, client, stage), arrays)
        return reply

    return capture_round


def _get_server_round(message: Message) -> int | None:
    """Flower's strategies send it in a `ConfigRecord`, and its legacy workflow as `group_id`."""
    for config in message.content.config_records.values():
        if "server-round" in config:
            return int(str(config["server-round"]))
    group_id = message.metadata.group_id
    return int(group_id) if group_id.isdecimal() else None


def _find_unused_round(root: Path, client: str) -> int:
    return next(n for n in count(1) if not _build_path(root, n, client, "after").exists())


def _build_path(root: Path, round_number: int, client: str, stage: str) -> Path:
    return root / f"round-{round_number}" / f"{client}.{stage}.npz"


def _read_arrays(message: Message, record_key: str | None) -> dict[str, np.ndarray]:
    records = message.content.array_records
    if not records:
        return {}
    if len(records) > 1 and record_key not in records:
        raise ValueError(
            f"The message has the ArrayRecords {list(records)}. Pass the key of the model's "
            f"weights to make_capture_mod as record_key, which is {record_key!r}."
        )
    (record,) = (value for key, value in records.items() if len(records) == 1 or key == record_key)
    # Secure aggregation and legacy clients leave placeholders without data.
    return {name: array.numpy() for name, array in record.items() if array.data}


def _save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Atomically, so that an interrupted client leaves no truncated file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)
    temporary_path.replace(path)
