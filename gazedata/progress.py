"""Notes and progress on standard error: a live bar in a terminal, plain lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from .common.errors import printable, printable_message

LOG_INTERVAL_S = 30.0


class _BestEffortStream:
    """A closed terminal or pipe must not end the work, or keep a checkpoint from being saved."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()


class _BestEffortConsole(Console):
    @property
    def file(self) -> IO[str]:
        return cast(IO[str], _BestEffortStream(super().file))

    @file.setter
    def file(self, new_file: IO[str]) -> None:
        self._file = new_file


console = _BestEffortConsole(stderr=True, markup=False, highlight=False, emoji=False)
"""Set `console.quiet = True` to silence gazekit."""


def note(message: str) -> None:
    console.print(printable_message(message), soft_wrap=True)


class Meter:
    """Counts finished work, and shows its speed and the time left."""

    def __init__(self, display: Progress, title: str, total: int, unit: str, done: int) -> None:
        self._display, self._title, self._total, self._unit = display, title, total, unit
        self._task = display.add_task(printable(title), total=total, completed=done, status="")
        self._done = self._done_at_start = done
        self._started_s = self._logged_s = time.monotonic()

    def advance(self, amount: int, detail: str = "") -> None:
        self._done += amount
        now_s = time.monotonic()
        rate = (self._done - self._done_at_start) / max(now_s - self._started_s, 1e-9)
        left = timedelta(seconds=round((self._total - self._done) / rate)) if rate else "?"
        speed = f"{self._done:,}/{self._total:,} {self._unit}, {rate:,.0f}/s, {left} left"
        status = f"{detail}, {speed}" if detail else speed
        self._display.update(self._task, completed=self._done, status=status)
        if self._display.disable and now_s - self._logged_s >= LOG_INTERVAL_S:
            self._logged_s = now_s
            note(f"{self._title}: {status}")


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Meter]:
    """Show the progress of `total` units of work, of which `done` were finished earlier."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[status]}", markup=False),
    )
    hidden = not console.is_interactive
    display = Progress(
        *columns, console=console, transient=True, disable=hidden, redirect_stdout=False
    )
    # Older versions of rich print a blank line on stopping even a hidden display.
    with nullcontext() if hidden else display:
        yield Meter(display, title, total, unit, done)
