"""How a run is going: a bar on a terminal, and plain lines elsewhere."""

import datetime
import logging
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from transformer_jax.training.logging.metrics import Row

logger = logging.getLogger(__name__)


class ProgressReport:
    def __init__(self, step: int, steps: int) -> None:
        self._steps = steps
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self._bar = Progress(
            *columns, console=Console(stderr=True), disable=not sys.stderr.isatty(), redirect_stdout=False
        )
        self._task = self._bar.add_task("compiling", total=steps, completed=step)
        self._bar.start()

    def step(self, row: Row, seconds_a_step: float, logged: bool) -> None:
        left = datetime.timedelta(seconds=round((self._steps - row["step"]) * seconds_a_step))
        status = f"loss {row['loss']:.4f}, {row['target_tokens_per_second']:,.0f} tokens/s, {left} left"
        self._bar.update(self._task, completed=row["step"], description=status)
        if logged and self._bar.disable:
            logger.info(f"Step {row['step']}/{self._steps}: {status}")

    def dev(self, row: Row) -> None:
        told = [f"dev loss {row['dev_loss']:.4f}, perplexity {row['dev_perplexity']:.2f}"] if "dev_loss" in row else []
        told += [f"BLEU {row['dev_bleu']:.2f} (greedy)"] if "dev_bleu" in row else []
        told += [f"{name} {value:.4f}" for name, value in row.items() if "/" in name]
        logger.info(f"Step {row['step']}: {', '.join(told)}")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
