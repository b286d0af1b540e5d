"""Progress bars, in a terminal or a notebook. Anywhere else they are silent."""

import concurrent.futures
import contextlib
import datetime
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

F = TypeVar("F")

_REDRAW_SECONDS = 0.2


@dataclass(slots=True)
class Count:
    """What a bar shows. Another thread draws it, so changing it costs next to nothing."""

    #: ``None`` while it is not known.
    total: int | None = None
    #: Those that have ended in any way, so ``failed`` and ``cancelled`` too.
    ended: int = 0
    failed: int = 0
    cancelled: int = 0

    def __str__(self) -> str:
        parts = [f"{self.ended:,} tasks"]
        if self.total is not None:
            parts = [f"{self.ended:,} of {self.total:,} tasks"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.cancelled:
            parts.append(f"{self.cancelled:,} cancelled")
        return ", ".join(parts)


def progress(futures: Iterable[F]) -> Iterator[F]:
    """Yield futures as they complete, under a progress bar.

    They may come from any executor, or from Dask. Failed and cancelled ones are yielded too.
    """
    listed: list[Any] = list(futures)
    for future in listed:
        if not hasattr(future, "add_done_callback"):
            raise TypeError(
                f"progress needs futures, not {type(future).__name__}. Use submit, not map."
            )
    return _under_bar(set(listed))


@contextlib.contextmanager
def progress_bar(total: int | None = None) -> Iterator[Count]:
    """Show a bar for as long as the block lasts. The block keeps the count up to date."""
    count = Count(total)
    surface = _notebook if in_notebook() else _terminal if _is_terminal(sys.stderr) else None
    if surface is None:
        yield count
        return
    start, over = time.monotonic(), threading.Event()
    with surface(count) as draw:

        def keep_drawing() -> None:
            while not over.wait(_REDRAW_SECONDS):
                draw(_caption(count, time.monotonic() - start))

        painter = threading.Thread(target=keep_drawing, name="pilotage-progress", daemon=True)
        painter.start()
        try:
            yield count
        finally:
            over.set()
            painter.join()
            draw(_caption(count, time.monotonic() - start))


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _under_bar(futures: set[Any]) -> Iterator[Any]:
    with progress_bar(len(futures)) as count:
        standard = all(isinstance(future, concurrent.futures.Future) for future in futures)
        completed = concurrent.futures.as_completed(futures) if standard else _called_back(futures)
        del futures  # A result that the caller has dropped must not be kept here.
        for future in completed:
            count.ended += 1
            if future.cancelled():
                count.cancelled += 1
            elif future.exception() is not None:
                count.failed += 1
            yield future


def _called_back(futures: set[Any]) -> Iterator[Any]:
    completed: queue.SimpleQueue[Any] = queue.SimpleQueue()
    total = len(futures)
    while futures:
        futures.pop().add_done_callback(completed.put)
    for _ in range(total):
        yield completed.get()


def _caption(count: Count, seconds: float) -> str:
    caption = f"{count} in {datetime.timedelta(seconds=int(seconds))}"
    if count.total and 0 < count.ended < count.total and seconds >= 1:
        left = seconds * (count.total - count.ended) / count.ended
        caption += f", about {datetime.timedelta(seconds=round(left))} left"
    return caption


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # No stream, or a closed one.
        return False


@contextlib.contextmanager
def _terminal(count: Count) -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    # What is printed meanwhile goes above the bar, unless it is meant for a file or a pipe.
    with Progress(
        BarColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=_is_terminal(sys.stdout),
    ) as bar:
        row = bar.add_task(str(count), total=count.total)
        yield lambda caption: bar.update(
            row, total=count.total, completed=count.ended, description=caption, refresh=True
        )


@contextlib.contextmanager
def _notebook(count: Count) -> Iterator[Callable[[str], None]]:
    from IPython.display import display

    def bundle(caption: str) -> dict[str, str]:
        known = "" if count.total is None else f' value="{count.ended}" max="{count.total}"'
        bar = f'<progress{known} style="width: 20em; vertical-align: middle"></progress>'
        return {"text/plain": caption, "text/html": f"{bar} {caption}"}

    shown = str(count)
    handle = display(bundle(shown), raw=True, display_id=True)

    def draw(caption: str) -> None:
        nonlocal shown
        if caption != shown:
            shown = caption
            handle.update(bundle(caption), raw=True)

    yield draw
