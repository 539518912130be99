"""Structured log events, and progress reporting for runs, studies and fits.

structlog renders each event as logfmt and passes it to the standard library's logger `recmarket`,
so nothing is printed unless the application enables that logger at the level INFO.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from market.formatting import escape_control_characters

LOGGER = logging.getLogger("recmarket")
PROGRESS_LOGGER = logging.getLogger("recmarket.progress")
PROGRESS_INTERVAL_SECONDS = 10.0

ProgressCallback = Callable[[int], None]


def log_event(event: str, logger: logging.Logger = LOGGER, **fields: Any) -> None:
    """Log `event` with `fields` at the level INFO."""
    if logger.isEnabledFor(logging.INFO):
        _get_structured_logger(logger).info(event, **fields)


@contextmanager
def track_progress(task: str, total: int, **fields: Any) -> Iterator[ProgressCallback]:
    """Log the events `TASK_started`, `TASK_progress` and `TASK_finished` for the enclosed work.

    Args:
        task: The prefix of the event names, such as "run".
        total: The number of units of work.
        **fields: Added to every event.

    Yields:
        A callback that takes the number of completed units. It logs at most one event in
        `PROGRESS_INTERVAL_SECONDS`, so a short task logs no progress.
    """
    start_time = last_event_time = time.monotonic()

    def report_progress(completed: int) -> None:
        nonlocal last_event_time
        now = time.monotonic()
        if now - last_event_time >= PROGRESS_INTERVAL_SECONDS:
            last_event_time = now
            counts = {"completed": completed, "total": total, "seconds": round(now - start_time)}
            log_event(f"{task}_progress", PROGRESS_LOGGER, **fields, **counts)

    log_event(f"{task}_started", **fields, total=total)
    yield report_progress
    log_event(f"{task}_finished", **fields, seconds=round(time.monotonic() - start_time, 2))


@contextmanager
def show_progress_bar(description: str, total: int) -> Iterator[ProgressCallback]:
    """Draw a progress bar on standard error, if that is a terminal or a notebook.

    Yields:
        A callback that takes the number of completed units, out of `total`.
    """
    from rich import console, progress  # a run from Python has no bar, and skips this import

    stderr = console.Console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        disable=not (stderr.is_terminal or stderr.is_jupyter),
    ) as bar:
        task_id = bar.add_task(escape_control_characters(description), total=total)
        yield lambda completed: bar.update(task_id, completed=completed)


@cache
def _get_structured_logger(logger: logging.Logger) -> Any:
    import structlog  # deferred, because most commands log no event and the import takes 50 ms

    render_logfmt = structlog.processors.LogfmtRenderer(key_order=["timestamp", "event"])
    return structlog.wrap_logger(
        logger,
        processors=[
            structlog.processors.TimeStamper(fmt="%Y-%m-%dT%H:%M:%SZ"),
            render_logfmt,
            lambda _logger, _method, line: escape_control_characters(str(line)),
        ],
        wrapper_class=structlog.stdlib.BoundLogger,
    )
