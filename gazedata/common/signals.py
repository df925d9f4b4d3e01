"""Delaying Ctrl-C, SIGTERM and SIGHUP until a step that must not be interrupted is done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Windows has no SIGHUP.
STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Yield a list that holds the signal once one has come; it acts when the block ends.

    A second Ctrl-C acts at once. The others never do: a launcher or a shell may send one twice.
    """
    received: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    watched = STOP_SIGNALS if on_main_thread else []
    earlier = {number: signal.getsignal(number) for number in watched}
    earlier = {
        n: handler for n, handler in earlier.items() if handler not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def defer(number: int, frame: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            restore()

    for number in earlier:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])
        raise KeyboardInterrupt  # The caller's handler returned, but the work has already stopped.
