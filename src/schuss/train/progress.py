"""Showing how a run is going, on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from schuss.train.history import History

ReportProgress = Callable[[float], None]  # takes the fraction of the present epoch that is done


@contextmanager
def progress_display(history: History, epochs: int, wanted: bool) -> Iterator[ReportProgress]:
    if not wanted or sys.stderr is None:
        yield lambda fraction: None
        return
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    with (_bar if live else _lines)(history, epochs) as draw:
        due = 0.0

        def show(fraction: float) -> None:
            nonlocal due
            if (now := time.monotonic()) >= due and draw(fraction):
                due = now + (0.1 if live else 1)

        try:
            yield show
        finally:
            draw(0)


def _line(history: History, epochs: int) -> str:
    return f"epoch {len(history.loss)}/{epochs}  {history.summary()}"


@contextmanager
def _lines(history: History, epochs: int) -> Iterator[Callable[[float], bool]]:
    shown = 0

    def draw(fraction: float) -> bool:
        nonlocal shown
        if is_new := len(history.loss) > shown:
            shown = len(history.loss)
            print(_line(history, epochs), file=sys.stderr, flush=True)
        return is_new

    yield draw


@contextmanager
def _bar(history: History, epochs: int) -> Iterator[Callable[[float], bool]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    # Notebooks redraw a line as terminals do, and that needs no widgets.
    console = Console(stderr=True, force_terminal=True, force_jupyter=False)
    columns = (
        BarColumn(20),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=epochs)

        def draw(fraction: float) -> bool:
            done = len(history.loss) + fraction
            bar.update(task, completed=done, description=_line(history, epochs), refresh=True)
            return True

        yield draw
