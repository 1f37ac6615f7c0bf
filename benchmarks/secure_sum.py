"""Time one round of secure aggregation on each backend.

python benchmarks/secure_sum.py --clients 100 --values 420000 --dropout 0.1
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

from fedmm_audit.errors import InputError
from fedmm_audit.secure_sum import CryptenServers, FixedPoint, Outcome, Stage, make_plan, masked_sum


def time_backend(name: str, run: Callable[[], Outcome], expected: np.ndarray, repeats: int) -> None:
    timings = []
    for _ in range(repeats + 1):
        start_time = perf_counter()
        outcome = run()
        timings.append(
            (perf_counter() - start_time, outcome.client_seconds, outcome.server_seconds)
        )
        if outcome.total is None or not np.array_equal(outcome.total, expected):
            raise SystemExit(f"{name}: {outcome.abort_reason or 'the sum is wrong'}")
    total, client, server = map(median, zip(*timings[1:], strict=True))  # the first warms up
    print(
        f"{name}: round {total:.3f} s, each client {client:.4f} s, server {server:.3f} s, "
        f"up {outcome.upload_bytes:,.0f} B, down {outcome.download_bytes:,.0f} B"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one round of secure aggregation.")
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--values", type=int, default=420_000)
    parser.add_argument("--dropout", type=float, default=0.0, help="share that sends no vector")
    parser.add_argument("--neighbours", type=int, help="overrides the masking graph's degree")
    parser.add_argument("--backend", choices=["masking", "crypten", "both"], default="both")
    parser.add_argument("--repeats", type=int, default=3, help="the median is printed")
    options = parser.parse_args()

    updates = np.random.default_rng(0).standard_normal(
        (options.clients, options.values), np.float32
    )
    start_time = perf_counter()
    vectors, _ = FixedPoint(8.0, options.clients).encode(updates)
    print(
        f"encoding, for the whole cohort and not counted below: {perf_counter() - start_time:.3f} s"
    )
    threshold = math.ceil(2 * options.clients / 3)
    dropouts = dict.fromkeys(range(round(options.dropout * options.clients)), Stage.VECTOR)
    expected = vectors[len(dropouts) :].sum(axis=0, dtype=np.uint32)

    if options.backend != "crypten":
        print(make_plan(options.clients, threshold, options.neighbours))
        run = partial(masked_sum, vectors, threshold, dropouts, options.neighbours)
        time_backend("masking", run, expected, options.repeats)
    if options.backend != "masking":
        with CryptenServers() as servers:
            run = partial(servers.sum, vectors, threshold, dropouts)
            time_backend("crypten", run, expected, options.repeats)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(str(error)) from None
