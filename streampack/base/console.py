"""Terminal output in which users' text stays text."""

import contextlib
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from streampack.errors import printable

if TYPE_CHECKING:
    from rich.console import Console

_SECONDS_A_LINE = 30


def console(*, stderr: bool = False) -> "Console":
    """Return a console that reads no markup and folds no lines."""
    from rich.console import Console  # which is slow to import, and many runs print nothing

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(text: str = "", *, stderr: bool = False) -> None:
    console(stderr=stderr).print(printable(text))


@contextlib.contextmanager
def progress_bar(unit: str, *, is_wanted: bool = True) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function of (done, total). Where no bar can be drawn, a line comes now and then."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    screen, told = console(stderr=True), time.monotonic()
    is_seen = find_spec("ipywidgets") is not None if screen.is_jupyter else screen.is_terminal

    def advance(done: int, total: int | None) -> None:
        nonlocal told
        progress.update(task, completed=done, total=total)
        if is_wanted and not is_seen and time.monotonic() - told > _SECONDS_A_LINE:
            told = time.monotonic()
            say(f"{done:,} of about {total:,} {unit}" if total else f"{done:,} {unit}", stderr=True)

    columns = (
        BarColumn(),
        TaskProgressColumn(),
        "{task.completed:,} {task.description}",
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=screen, transient=True, disable=not (is_seen and is_wanted)) as progress:
        task = progress.add_task(unit, total=None)
        yield advance
