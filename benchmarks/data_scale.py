"""CPU seconds of the work on data, for ten records a client, at two sizes a factor of ten apart.

Usage: python benchmarks/data_scale.py
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from timeit import Timer

import numpy as np

from fedmm_audit.cache import Cache
from fedmm_audit.config.data import DataSettings, PartitionSettings
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.config.victims import VictimSettings
from fedmm_audit.data.membership_splits import (
    build_candidates,
    draw_membership_mask,
    select_members,
)
from fedmm_audit.data.partitions import partition_rows
from fedmm_audit.data.prepare import prepare
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.runner.victims import choose_victims
from fedmm_audit.scoring.ranking import Ranking, measure_ranking


def measure_seconds(work: Callable[[], object]) -> float:
    """The best of three, each of enough calls to last 0.2 s."""
    timer = Timer(work, "import gc; gc.enable()", process_time)
    calls, first = timer.autorange()
    return min(first, *timer.repeat(2, calls)) / calls


def write_manifest(path: Path, clients: int) -> None:
    rng = np.random.default_rng(0)
    texts = (
        " ".join(f"w{word}" for word in seconds) for seconds in rng.zipf(1.3, (10 * clients, 8))
    )
    rows = (f"{row % 7},c{row // 10},{text}\n" for row, text in enumerate(texts))
    path.write_text("label,client,text\n" + "".join(rows))


def prepare_uncached(settings: DataSettings, cache: Cache) -> Dataset:
    cache.clear()
    return prepare(settings, cache)


def measure_stages(directory: Path, clients: int) -> dict[str, float]:
    write_manifest(directory / "manifest.csv", clients)
    settings, cache = DataSettings(name=str(directory / "manifest.csv")), Cache.from_root(directory)
    data, rows = prepare(settings, cache), np.arange(10 * clients)
    skew = PartitionSettings(name="dirichlet", alpha=0.1, clients=clients, min_records=5)
    sizes = [len(seconds) for seconds in data.clients]
    runs = [(Schedule(len(sizes), TrainSettings(), seed), sizes) for seed in range(3)]
    scores = np.random.default_rng(0).random(len(rows))
    ranking = Ranking(scores, rows % 2 == 0, rows // 10, 0 * rows)

    def split_members() -> None:
        candidates = build_candidates(data, "record")
        select_members(data, candidates, draw_membership_mask(candidates, 0))

    return {
        "Preparing the manifest": measure_seconds(lambda: prepare_uncached(settings, cache)),
        "The same, cached": measure_seconds(lambda: prepare(settings, cache)),
        "A Dirichlet partition": measure_seconds(
            lambda: partition_rows(rows, rows[:0], rows % 7, None, skew, 0)
        ),
        "The membership split": measure_seconds(split_members),
        "Choosing victims": measure_seconds(lambda: choose_victims(runs, 1, VictimSettings())),
        "The worst client's AUC": measure_seconds(
            lambda: measure_ranking("worst_client_auc", ranking)
        ),
    }


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        clipart = measure_seconds(
            lambda: prepare_uncached(DataSettings(), Cache.from_root(Path(directory)))
        )
        print(f"Preparing clipart: {clipart:.2f}")
        small, large = (measure_stages(Path(directory), clients) for clients in (1000, 10_000))
    for name, seconds in small.items():
        print(
            f"{name}: {seconds:.4f} and {large[name]:.3f}, a factor of {large[name] / seconds:.1f}"
        )
