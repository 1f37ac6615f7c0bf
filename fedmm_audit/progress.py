"""Progress and time left, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fedmm_audit.printable import for_terminal

_LOG_SECONDS = 20


class Display:
    def __init__(self, enabled: bool) -> None:
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)

    def say(self, message: str) -> None:
        self._console.print(
            for_terminal(message, self._console.encoding), soft_wrap=True, emoji=False
        )

    @contextmanager
    def show_progress(self, stage: str) -> Iterator[Callable[[float], None]]:
        """Yield a callback that takes the completed fraction, from 0 to 1."""
        live = self._console.is_interactive and not self._console.quiet
        columns = (
            TextColumn(stage),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}"),
        )
        started = logged = monotonic()
        with Progress(*columns, console=self._console, transient=True, disable=not live) as bar:
            task = bar.add_task("", total=1)

            def update_progress(done: float) -> None:
                nonlocal logged
                remaining_seconds = (monotonic() - started) * (1 - done) / max(done, 1e-9)
                description = f"{_format_duration(remaining_seconds)} left" if done else "starting"
                bar.update(task, completed=done, description=description)
                if not live and monotonic() - logged > _LOG_SECONDS:
                    logged = monotonic()
                    self.say(f"{stage}: {done:.0%}, {description}")

            yield update_progress
        self.say(f"{stage}: done in {_format_duration(monotonic() - started)}")


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
