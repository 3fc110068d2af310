"""Agreement among processes. Every host must make the same calls in the same order. One host pays nothing."""

import concurrent.futures
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from transformer_jax.errors import UserError

T = TypeVar("T")


def is_leader() -> bool:
    """Whether this is the process that plans the data and writes the logs."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's value, which must be something that JSON can hold."""
    if jax.process_count() == 1:
        return [value]
    encoded = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(encoded))).max())
    padded = np.frombuffer(encoded.ljust(1 << max(8, longest.bit_length())), np.uint8)  # Few shapes, few compilations.
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def to_host(tree: Any) -> Any:
    """Arrays in NumPy and whole, though other hosts may hold parts of them."""
    return jax.tree.map(
        lambda x: np.asarray(x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)), tree
    )


def on_every_host(work: Callable[[], T]) -> list[T]:
    """Runs `work` on each host, however long it takes. All hosts get all results, or the first UserError."""
    if jax.process_count() == 1:
        return [work()]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        # Asking again and again keeps long work from running into a collective's timeout.
        while not all(gather(bool(concurrent.futures.wait([future], timeout=1).done))):
            pass
    error = future.exception()
    if error is not None and not isinstance(error, UserError):
        raise error
    outcomes = gather([None, [error.cause, error.remedy]] if error else [future.result(), None])
    for _, mistake in outcomes:
        if mistake:
            raise UserError(*mistake)
    return [result for result, _ in outcomes]


def on_leader(work: Callable[[], T]) -> T:
    """Runs `work` on the leader alone. All hosts get its result, or its UserError."""
    return on_every_host(work if is_leader() else lambda: cast(T, None))[0]


def share_out(work: Callable[[list[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    """`work(items)`, with each host doing its share."""
    hosts = jax.process_count()
    shares = gather(work(list(items[jax.process_index() :: hosts])))
    return [shares[index % hosts][index // hosts] for index in range(len(items))]
