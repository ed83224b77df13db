"""The progress of a long task: a bar on a terminal, and periodic log lines elsewhere."""

import logging
from collections.abc import Callable
from datetime import timedelta
from time import monotonic
from typing import Any

from mpigbdt.messages import LOGGER, log_message

_BAR_DELAY_SECONDS = 0.5  # A shorter task shows nothing, and never pays for importing Rich.
# The interval between lines is a fraction of the elapsed time, within these bounds in seconds.
_MIN_LINE_INTERVAL = 2.0
_MAX_LINE_INTERVAL = 60.0
_LINE_INTERVAL_FRACTION = 0.1


class Progress:
    """Reports the progress of one task.

    Use it as `with Progress("Training", round_count, comm.is_master) as progress: progress.update(count)`.
    """

    draws_bars = False  # The command line sets it if stderr is a terminal.

    def __init__(
        self,
        title: str,
        total_count: int | None = None,
        shown: bool = True,
        delay_seconds: float = 0,
    ) -> None:
        """Start a task of `total_count` steps, or of an unknown number.

        Nothing is displayed unless `shown` is true, nor during the first `delay_seconds`.
        """
        self._title = title
        self._total_count = total_count
        self._first_update: tuple[int, float] | None = None  # its step count and elapsed seconds
        self._is_enabled = shown and LOGGER.isEnabledFor(logging.INFO)
        self._start_time = monotonic()
        self._next_line_seconds = max(_MIN_LINE_INTERVAL, delay_seconds)
        self._bar_delay_seconds = max(_BAR_DELAY_SECONDS, delay_seconds)
        self._bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, completed_count: int, note: str | Callable[[], str] = "") -> None:
        """Report that `completed_count` steps are done. `note`, such as the latest metrics, follows that."""
        elapsed = monotonic() - self._start_time
        self._first_update = self._first_update or (completed_count, elapsed)
        min_elapsed = self._bar_delay_seconds if self.draws_bars else self._next_line_seconds
        if not self._is_enabled or elapsed < min_elapsed:
            return
        status = self._format_status(completed_count, note() if callable(note) else note, elapsed)
        if self.draws_bars:
            self._bar = self._bar or self._create_bar()
            self._bar.update(self._bar.task_ids[0], completed=completed_count, status=status)
        elif completed_count != self._total_count:
            log_message(f"{self._title} {status}")
            interval = min(max(_MIN_LINE_INTERVAL, elapsed * _LINE_INTERVAL_FRACTION), _MAX_LINE_INTERVAL)
            self._next_line_seconds = elapsed + interval

    def _format_status(self, completed_count: int, note: str, elapsed: float) -> str:
        """Return the step count, `note` and the remaining time, as estimated from `elapsed` seconds.

        The estimate leaves out the time up to the first update, which may include compiling.
        """
        first_count, first_elapsed = self._first_update or (completed_count, elapsed)
        total_count = self._total_count
        parts = [f"{completed_count:,}/{total_count:,}" if total_count else f"{completed_count:,}", note]
        if total_count and first_count < completed_count <= total_count:
            remaining = (
                (elapsed - first_elapsed) * (total_count - completed_count) / (completed_count - first_count)
            )
            parts.append(f"{timedelta(seconds=round(remaining))} left")
        return "  ".join(filter(None, parts))

    def _create_bar(self) -> Any:
        """Start and return a Rich progress bar on stderr with one task."""
        import rich.console
        import rich.progress

        bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=rich.console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=5,
        )
        bar.add_task(self._title, total=self._total_count, status="")
        bar.start()
        return bar
