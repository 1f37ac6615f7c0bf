"""Time and communication costs of a round, for the clients and the server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from fedmm_audit.secure_sum.encoding import Words
from fedmm_audit.secure_sum.messages import ServerView
from fedmm_audit.secure_sum.rounds import Outcome, ProtocolAbort


@dataclass
class Stopwatch:
    seconds: float = 0.0

    @contextmanager
    def measure(self) -> Iterator[None]:
        start_time = perf_counter()
        try:
            yield
        finally:
            self.seconds += perf_counter() - start_time


@dataclass
class Meter:
    """Totals over a cohort, which an `Outcome` reports for each client."""

    cohort_size: int
    clients: Stopwatch = field(default_factory=Stopwatch)
    server: Stopwatch = field(default_factory=Stopwatch)
    upload_bytes: int = 0
    download_bytes: int = 0

    def build_outcome(
        self,
        result: Words | ProtocolAbort,
        contributors: Sequence[int],
        view: ServerView | None = None,
    ) -> Outcome:
        total = None if isinstance(result, ProtocolAbort) else result
        return Outcome(
            total=total,
            contributors=() if total is None else tuple(contributors),
            abort_reason=str(result) if total is None else None,
            view=view,
            client_seconds=self.clients.seconds / self.cohort_size,
            server_seconds=self.server.seconds,
            upload_bytes=self.upload_bytes / self.cohort_size,
            download_bytes=self.download_bytes / self.cohort_size,
        )
