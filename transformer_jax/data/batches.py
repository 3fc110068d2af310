"""Global batches, planned alike on every host. A host builds only the arrays of its own rows."""

import concurrent.futures
from collections.abc import Generator, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from transformer_jax.data.reading import groups
from transformer_jax.data.rows import Batch, Plan, Rows
from transformer_jax.model.inputs import Sequences

T = TypeVar("T")


class Cursor(NamedTuple):
    """The next row to train on. This is all the state that the data has."""

    epoch: int = 0
    window: int = 0
    row: int = 0


def row_layout(batch_rows: int, shards: int, most_rows: int) -> np.ndarray:
    """Row numbers as [shards, micro-batches, rows]. Numbers from `batch_rows` on stand for empty rows.

    >>> row_layout(7, shards=2, most_rows=2).tolist()
    [[[0, 1], [2, 3]], [[4, 5], [6, 7]]]
    """
    per_shard = -(-batch_rows // shards)
    largest = min(most_rows, per_shard)
    # The size that wastes the fewest rows, among those not far below the limit.
    rows = min(range(largest, largest // 2, -1), key=lambda size: -per_shard % size)
    return np.arange(shards * -(-per_shard // rows) * rows, dtype=np.int32).reshape(shards, -1, rows)


def _build(rows: Rows, plans: list[Plan], layout: np.ndarray) -> Batch:
    source, target, labels = rows.fill([plans[row] if row < len(plans) else [] for row in layout.flat])
    shape = (*layout.shape, rows.length)

    def laid_out(sequences: Sequences) -> Sequences:
        return Sequences(*(array.reshape(shape) for array in sequences))

    return Batch(source and laid_out(source), laid_out(target), labels.reshape(shape), layout)


def training_batches(
    rows: Rows, seed: int, cursor: Cursor, batch_rows: int, layout: np.ndarray
) -> Iterator[tuple[Batch, Cursor]]:
    """Batches without end from `cursor` on, each with the cursor after it. `layout` is this host's part."""
    epoch, window, row = cursor
    plans = rows.plan(seed, epoch, window)
    while True:
        taken: list[Plan] = []
        while len(taken) < batch_rows:
            if row >= len(plans):
                epoch, window, row = (epoch, window + 1, 0) if window + 1 < rows.windows else (epoch + 1, 0, 0)
                plans = rows.plan(seed, epoch, window)
            more = plans[row : row + batch_rows - len(taken)]
            taken += more
            row += len(more)
        yield _build(rows, taken, layout), Cursor(epoch, window, row)


def evaluation_batches(rows: Rows, batch_rows: int, layout: np.ndarray) -> Iterator[Batch]:
    """Every example exactly once. All hosts get the same number of batches."""
    plans = (plan for window in range(rows.windows) for plan in rows.plan(None, 0, window))
    return (_build(rows, group, layout) for group in groups(plans, batch_rows))


def prefetch(items: Iterator[T], depth: int = 2) -> Generator[T]:
    """The items of an endless iterator, made ahead of time on another thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pending = [pool.submit(next, items) for _ in range(depth)]
        while True:
            pending.append(pool.submit(next, items))
            yield pending.pop(0).result()
