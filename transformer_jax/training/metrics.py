"""A run's measurements: `metrics.jsonl`, TensorBoard's events and `curves.png`."""

import contextlib
import json
import os
import tempfile
from typing import Any

from etils import epath

from transformer_jax.files import is_remote, whole_file, write_whole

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
        from matplotlib.figure import Figure

        panels = {
            "Loss (nats a token)": ["loss", "dev_loss"],
            "Dev BLEU": ["dev_bleu"],
            "Learning rate": ["learning_rate"],
        }
        sown = sorted({name for row in self._rows for name in row if "/" in name})
        panels |= {name.replace("$", r"\$"): [name] for name in sown}  # Matplotlib reads $...$ as mathematics.
        panels = {title: names for title, names in panels.items() if series(self._rows, names[0])[0]}
        if not panels:
            return
        rows, columns = -(-len(panels) // 3), min(3, len(panels))
        figure = Figure(figsize=(4 * columns, 3.2 * rows), layout="constrained")
        for place, (title, names) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, place)
            for name in names:
                axes.plot(*series(self._rows, name), "o-" if name.startswith("dev") else "-", label=name, markersize=3)
            axes.set(title=title, xlabel="Step")
            axes.spines[["top", "right"]].set_visible(False)
        figure.axes[0].legend(frameon=False)
        with whole_file(self._folder / "curves.png") as stream:
            figure.savefig(stream, format="png", dpi=120)

    def close(self) -> None:
        self._board.close()
        if self._staging:
            self._staging.cleanup()
