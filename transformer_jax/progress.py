"""The progress bar of a run and of a study. It shows only on a terminal."""

import datetime
import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


class ProgressBar:
    def __init__(self, total: float, done: int = 0) -> None:
        self.is_shown = sys.stderr.isatty()
        columns = BarColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=Console(stderr=True), disable=not self.is_shown, redirect_stdout=False)
        self._task = self._bar.add_task("", total=total, completed=done)
        self._bar.start()

    def update(self, done: float, text: str, total: float | None = None) -> None:
        self._bar.update(self._task, completed=done, description=text, total=total)

    def close(self) -> None:
        if self.is_shown:
            self._bar.stop()
