"""Small random datasets and federations."""

from contextlib import ExitStack

import numpy as np

from fedmm_audit.config.parts import resolve_defenses
from fedmm_audit.config.training import ModelSettings, TrainSettings
from fedmm_audit.data.records import Dataset, Modality, Records, Schema, TabularColumn
from fedmm_audit.defenses.stack import build_defense_pipeline
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.target.factory import build_target

MODALITIES = {
    "pixels": Modality("pixels", "image", "pixels", (3, 10, 10)),
    "tokens": Modality("tokens", "text", "tokens", (5,), ("", *(f"w{i}" for i in range(59)))),
    "signal": Modality("signal", "signal", "signal", (21, 3)),
    "sequence": Modality("sequence", "video", "sequence", (5, 6)),
    "vector": Modality("vector", "image", "vector", (7,)),
}
COLUMNS = (
    TabularColumn("age", "number", mean=40, scale=10),
    TabularColumn("city", "category", True, ("<b>Bern</b>", "Oslo", "Rome")),
    TabularColumn("weight", "number", True, mean=70, scale=12),
    TabularColumn("visit", "date", mean=18262, scale=100),
    TabularColumn("smoker", "category", False, ("false", "true")),
)
TABLE = Modality("tabular", "tabular", "vector", (12,), columns=COLUMNS)
SMALL = {"hidden": 8, "filters": (4, 6), "image_filters": (4, 6), "embedding": 5, "dropout": 0.0}


def schema_of(forms=tuple(MODALITIES), multi_label=False):
    return Schema(tuple(MODALITIES[form] for form in forms), ("a", "b", "c"), multi_label)


def random_records(schema, count, seed=0, missing=0.2):
    rng = np.random.default_rng(seed)
    values, lengths = {}, {}
    for modality in schema.modalities:
        steps = modality.shape[0] if modality.has_steps else 1
        length = rng.integers(1, steps + 1, count) * (rng.random(count) >= missing)
        if modality.form == "tokens":
            array = rng.integers(1, len(modality.vocabulary), (count, steps))
        elif modality.columns:
            array = np.hstack([_random_cells(c, count, rng) for c in modality.columns], dtype="f4")
        else:
            array = rng.random((count, *modality.shape), np.float32)
        for row, end in zip(array, length, strict=True):
            row[end if modality.has_steps or not end else len(row) :] = 0
        values[modality.name], lengths[modality.name] = array, length
    if schema.multi_label:
        return Records(values, lengths, (rng.random((count, 3)) < 0.4).astype(np.float32))
    return Records(values, lengths, rng.integers(0, 3, count))


def _random_cells(column, count, rng):
    if column.kind == "category":
        return np.eye(column.width)[rng.integers(0, column.width - 1, count)]
    is_missing = column.has_missing & (rng.random(count) < 0.2)
    return np.column_stack([rng.normal(size=count) * ~is_missing, is_missing])[:, : column.width]


def table_dataset(directory, sizes):
    return dataset(directory, sizes, Schema((TABLE,), ("a", "b", "c")), missing=0)


def dataset(directory, sizes=(1, 2, 5, 9), schema=None, subjects=None, seed=0, missing=0.2):
    schema, total = schema or schema_of(), sum(sizes)
    directory.mkdir(exist_ok=True)
    random_records(schema, total + 40, seed, missing).save(directory)
    clients = tuple(np.split(np.arange(total), np.cumsum(sizes)[:-1]))
    dev, test, *aux = np.split(total + np.arange(40), [8, 16, 22, 28, 34])
    return Dataset(schema, directory, clients, dev, test, tuple(aux), subjects, str(directory))


def federation(data, defense=(), model=None, seed=0, cleanup=None, **train):
    defaults = {"optimizer": "fedavg", "clients_per_round": 1.0, "batch_size": 4, "rounds": 3}
    settings = TrainSettings(**defaults | train)
    classifier = build_target(data.schema, ModelSettings(**SMALL | (model or {})), seed)
    schedule = Schedule(len(data.clients), settings, seed)
    stack = resolve_defenses(list(defense))
    pipeline = build_defense_pipeline(stack, classifier, data, schedule, cleanup or ExitStack())
    return Federation(classifier, data.open(), data.clients, settings, pipeline, seed), schedule


def train(federation, schedule):
    """The outcome of every round."""
    state, outcomes = federation.initial_state(), []
    for number in range(1, schedule.settings.rounds + 1):
        outcomes.append(federation.run_round(state, schedule.cohort(number)))
        state = outcomes[-1].state
    return outcomes
