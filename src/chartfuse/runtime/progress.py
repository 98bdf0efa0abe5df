"""Progress reporting: bars on a terminal, and periodic log lines elsewhere."""

import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("chartfuse")
_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_LOG_INTERVAL = 30
_MIN_ITEMS_FOR_ESTIMATE = 32


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        self._console.print(record.getMessage(), style=style, markup=False, soft_wrap=True)


def show_progress() -> None:
    """Print the package's messages from now on, as the command does: for notebooks and scripts."""
    if not any(handler.name == __name__ for handler in log.handlers):
        handler = logging.StreamHandler(sys.stdout)
        handler.name = __name__
        log.addHandler(handler)
    log.setLevel(logging.INFO)
    # In a notebook, tqdm warns about a widget that Chartfuse does not use.
    warnings.filterwarnings("ignore", "IProgress not found")


@contextmanager
def display_progress() -> Iterator[None]:
    """Show the package's messages and progress on standard error while the block runs."""
    console = Console(stderr=True, highlight=False, emoji=False)
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
    )
    handler, level = _ConsoleHandler(console), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    token = _display.set(display if console.is_terminal else None)
    try:
        yield
    finally:
        _display.reset(token)
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show progress towards `total` items under `description`.

    Yield a function to call with each count of newly finished items.
    """
    display = _display.get()
    if display is None:
        yield _create_progress_logger(description, total)
        return
    task = display.add_task(description, total=total)
    display.start()
    try:
        yield lambda count: display.advance(task, count)
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()


def _create_progress_logger(description: str, total: int) -> Callable[[int], None]:
    start_time = last_log_time = time.monotonic()
    finished_count = 0

    def advance(count: int) -> None:
        nonlocal finished_count, last_log_time
        finished_count += count
        now = time.monotonic()
        if now - last_log_time >= _LOG_INTERVAL and 0 < finished_count < total:
            last_log_time = now
            remaining = format_duration(
                (now - start_time) * (total - finished_count) / finished_count
            )
            # A batch's replies finish together, so the first few do not show the throughput.
            estimate = (
                f", about {remaining} left"
                if finished_count >= min(total / 2, _MIN_ITEMS_FOR_ESTIMATE)
                else ""
            )
            log.info("%s: %d of %d%s", description, finished_count, total, estimate)

    return advance


def format_duration(seconds: float) -> str:
    """Return `seconds` as rounded text in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
