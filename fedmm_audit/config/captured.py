"""Weights that real clients saved before and after a round."""

import re
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import model_validator

from fedmm_audit.config.base import AbsolutePath, Count, Settings
from fedmm_audit.errors import InputError

_SUFFIXES = (".safetensors", ".npz", ".pt", ".pth", ".bin")


class Pair(NamedTuple):
    client: str
    before: Path
    after: Path
    round: int = 1


class CapturedSettings(Settings):
    before: AbsolutePath | None = None
    """The weights that one client received."""
    after: AbsolutePath | None = None
    """The weights that it sent back."""
    client: str = ""
    """Its name in the manifest, whose records are then the ground truth for scoring."""
    folder: AbsolutePath | None = None
    """In place of those three: files named `CLIENT.before.*` and `CLIENT.after.*`, directly in
    it or in subdirectories `round-N`."""
    records: Count | None = None
    """How many records a client trained on, where the manifest does not have them."""
    training_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    """The dtype of the clients' weights between local steps. The precision of the files is
    inferred from their values."""
    simulated: bool = False
    """Train the same client from `before`, and attack that update. This makes a control."""

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if bool(self.folder) == bool(self.before) or bool(self.before) != bool(self.after):
            raise ValueError("give captured.before and captured.after, or else captured.folder")
        return self

    def find_pairs(self) -> list[Pair]:
        if self.before and self.after:
            pairs = [Pair(self.client, self.before, self.after)]
        else:
            assert self.folder
            directories = (self.folder, *self.folder.glob("round-*/"))
            pairs = [pair for directory in directories for pair in _find_pairs_in(directory)]
            pairs.sort(key=lambda pair: (pair.round, pair.client))
        if not pairs:
            raise InputError(
                f"{self.folder} holds no files like CLIENT.before.npz and CLIENT.after.npz."
            )
        paths = (path for pair in pairs for path in (pair.before, pair.after))
        if missing := [path for path in paths if not path.is_file()]:
            raise InputError(f"The captured weights {missing[0]} were not found.")
        return pairs


def _find_pairs_in(directory: Path) -> list[Pair]:
    round_match = re.fullmatch(r"round-0*([1-9][0-9]*)", directory.name)
    # Either file identifies a pair, so that an unpaired file is reported.
    names = {
        (Path(path.stem).stem, path.suffix)
        for path in directory.glob("*.*.*")
        if path.suffix in _SUFFIXES
        and path.stem.endswith((".before", ".after"))
        and not path.name.startswith("._")
    }
    return [
        Pair(
            client,
            directory / f"{client}.before{suffix}",
            directory / f"{client}.after{suffix}",
            int(round_match[1]) if round_match else 1,
        )
        for client, suffix in sorted(names)
    ]
