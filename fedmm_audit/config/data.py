"""Which data a run uses, and how it is split, partitioned and turned into arrays."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from fedmm_audit.config.base import (
    AbsolutePath,
    ComponentConfig,
    Count,
    Positive,
    Settings,
    ShareBelowOne,
)

MANIFEST_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
MAX_IMAGE_SIZE = 1024
MAX_STEPS = 100_000

DecimalMark = Literal["point", "comma"]


def _parse_headers(value: Any) -> tuple[str, ...]:
    """One header stands for a list, and YAML reads a header such as 2024 as a number."""
    headers = () if value is None else value if isinstance(value, list | tuple) else (value,)
    if not all(type(header) in (str, int) for header in headers):
        raise ValueError("it must be a list of column headers")
    return tuple(map(str, headers))


def _parse_feature_headers(value: Any) -> str | tuple[str, ...]:
    return value if value == "auto" else _parse_headers(value)


class PartitionSettings(ComponentConfig):
    name: Literal["natural", "iid", "dirichlet"] = "natural"
    """`natural` keeps the data's own clients, and is `dirichlet` for data that have none."""
    alpha: Positive = 0.5
    """Dirichlet concentration; smaller is more skewed."""
    clients: Count = 20
    """How many clients `iid` and `dirichlet` make."""
    shards: Count | None = None
    """Divide each natural client into this many, instead of pooling them into `clients`."""
    by: str | None = None
    """Divide each natural client by the values of this attribute first."""
    min_records: Count = 1
    """The minimum number of records per client."""


class FeatureSettings(Settings):
    image: str = "pixels"
    """`pixels`, or a frozen `transformers` model by short name, hub name or directory."""
    text: str = "tokens"
    """`tokens`, or a frozen `transformers` model."""
    video: str = "mobilenet_v2"
    """The frozen model that reads each frame."""


class DataSettings(ComponentConfig):
    name: str = "clipart"
    """A dataset's name, a manifest's path, or a directory with a subdirectory for each class."""
    root: AbsolutePath | None = None
    """The dataset's unpacked files or their archive."""
    fold: Count = 1
    """Which published fold or split to test on, where a dataset has several."""
    modalities: tuple[str | int, ...] | None = None
    """Use only these modalities, by name or by position from 0."""
    partition: PartitionSettings = PartitionSettings()
    """How training records are partitioned among clients."""
    features: FeatureSettings = FeatureSettings()
    """What the model reads of each medium: raw values, or a frozen model's features."""
    tokenizer: str | None = None
    """A `transformers` tokenizer by hub name or directory, in place of the table of words."""
    image_size: Annotated[Count, Field(le=MAX_IMAGE_SIZE)] = 32
    """The side, in pixels, to which raw images are fitted."""
    max_length: dict[str, Annotated[Count, Field(le=MAX_STEPS)]] = {}
    """The maximum number of tokens, frames or samples kept of each named modality."""
    test_fraction: ShareBelowOne = 0.2
    """The share held out for testing, where the data name no test split."""
    dev_fraction: ShareBelowOne = 0.1
    """The share of training data that chooses the checkpoint, where there is no dev split."""
    aux_fraction: ShareBelowOne = 0.15
    """The share of clients made public for attackers, where there is no aux split."""
    seed: NonNegativeInt = 0
    """Fixes splits and partitions, which all seeds of a run share."""
    columns: dict[str, str] = {}
    """Manifest roles mapped to the headers that hold them."""
    ignore: tuple[str, ...] = ()
    """Manifest columns to ignore."""
    tabular: Annotated[
        Literal["auto"] | tuple[str, ...], BeforeValidator(_parse_feature_headers)
    ] = ()
    """The manifest's feature columns, or `auto` for all that have no role."""
    categorical: Annotated[tuple[str, ...], BeforeValidator(_parse_headers)] = ()
    """Feature columns to read as categories, even if they hold numbers or many values."""
    sheet: str | None = None
    """The workbook's sheet; by default the one with a label column."""
    task: Literal["classification", "regression"] = "classification"
    """With `regression`, a manifest's label is a number, trained on with squared error."""
    label_separator: str | None = None
    """Splits a manifest's label into several, which makes the task multi-label."""
    public_labels: bool = False
    """Show a manifest's sentence-length labels and attribute values in outputs."""
    decimal_mark: DecimalMark | None = None
    """Of signal CSV files, features and targets. Without it, ambiguous numbers are refused."""

    @property
    def is_manifest(self) -> bool:
        return self.name.lower().endswith(MANIFEST_SUFFIXES)

    @property
    def is_directory(self) -> bool:
        """Resolved settings hold a directory as an absolute path, which no dataset's name is."""
        return Path(self.name).is_absolute() and not self.is_manifest
