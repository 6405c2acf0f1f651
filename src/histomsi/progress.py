"""Progress of long work: a bar on a terminal, and a line now and then in a log file."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

LOG_EVERY_SECONDS = 15

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that any thread can call with the amount of work that it has just finished."""
    columns = (TextColumn(description, markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    lock = threading.Lock()
    logged = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=total)

        def advance(amount: float) -> None:
            nonlocal logged
            with lock:
                bar.advance(task, amount)
                if not console.is_terminal and time.monotonic() - logged > LOG_EVERY_SECONDS:
                    logged = time.monotonic()
                    console.print(f"{description}: {bar.tasks[0].percentage:.0f}%")

        yield advance
