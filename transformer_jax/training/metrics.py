"""A run's measurements: `metrics.jsonl` and TensorBoard's events."""

import contextlib
import json
import os
import tempfile
from typing import Any

from etils import epath

from transformer_jax.files import is_remote, write_whole

Row = dict[str, Any]


def read_metrics(folder: epath.Path) -> list[Row]:
    path, rows = folder / "metrics.jsonl", []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # A kill may have cut the last line.
            rows.append(json.loads(line))
    return rows


def series(rows: list[Row], name: str) -> tuple[list[int], list[float]]:
    return [row["step"] for row in rows if name in row], [row[name] for row in rows if name in row]


class MetricLog:
    """Goes on after `step`. Rows beyond it belong to work that was lost, and will be written again."""

    def __init__(self, folder: epath.Path, step: int) -> None:
        from tensorboardX import SummaryWriter

        self._folder, self._path = folder, folder / "metrics.jsonl"
        self._rows = [row for row in read_metrics(folder) if row["step"] <= step]
        self._rewrite()
        # A bucket cannot append, so there the events are written locally and copied at each checkpoint.
        self._staging = tempfile.TemporaryDirectory() if is_remote(folder) else None
        events = self._staging.name if self._staging else os.fspath(folder / "tensorboard")
        self._board = SummaryWriter(events, purge_step=step + 1, flush_secs=10)

    def _rewrite(self) -> None:
        write_whole(self._path, "".join(json.dumps(row) + "\n" for row in self._rows))

    def write(self, row: Row) -> None:
        self._rows.append(row)
        if not self._staging:
            with open(self._path, "a") as file:
                file.write(json.dumps(row) + "\n")
        for name in row.keys() - {"step"}:
            self._board.add_scalar(name, row[name], row["step"])

    def flush(self) -> None:
        """Called before a checkpoint, so that the log is never behind it."""
        self._rewrite()
        self._board.flush()
        for path in epath.Path(self._staging.name).iterdir() if self._staging else []:
            write_whole(self._folder / "tensorboard" / path.name, path.read_bytes())

    def plot(self) -> None:
        from transformer_jax.training import curves

        curves.draw(self._rows, self._folder)

    def close(self) -> None:
        self._board.close()
        if self._staging:
            self._staging.cleanup()
