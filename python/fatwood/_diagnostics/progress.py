"""One line on a terminal, while a compilation takes long."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

PATIENCE_SECONDS = 2.0
TICK_SECONDS = 0.5
ERASE = "\r\x1b[K"

_showing = threading.Lock()  # The outermost compilation speaks for those inside it.


def _tick(terminal: TextIO, title: str, ended: threading.Event) -> None:
    start = time.monotonic()
    if ended.wait(PATIENCE_SECONDS):
        return
    while not ended.is_set():
        print(
            f"{ERASE}Fatwood is compiling {title}: {time.monotonic() - start:.0f} s",
            end="",
            file=terminal,
            flush=True,
        )
        ended.wait(TICK_SECONDS)
    print(ERASE, end="", file=terminal, flush=True)


@contextlib.contextmanager
def shown(title: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if sys.stderr and sys.stderr.isatty() and _showing.acquire(blocking=False):
            undo.callback(_showing.release)
            ended = threading.Event()
            ticker = threading.Thread(target=_tick, args=(sys.stderr, title, ended), daemon=True)
            ticker.start()
            undo.callback(ticker.join)
            undo.callback(ended.set)
        yield
