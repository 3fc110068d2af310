"""Makes shards on all cores. Only this process reads large files and writes, so a worker can die at any moment."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from transformer_jax.config import Config
from transformer_jax.cores import usable_cores
from transformer_jax.data.readers.reader import Reader
from transformer_jax.data.shards.cutting import Content, contents
from transformer_jax.data.shards.encoding import encode_shard
from transformer_jax.data.shards.plan import Shard, Source
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import write_whole
from transformer_jax.progress import ProgressBar, duration

logger = logging.getLogger(__name__)

_WORTH_WORKERS = 1.5  # In shards. Less is done sooner than processes start.
_SECONDS_BETWEEN_LINES = 10


class Order(NamedTuple):
    """Shards of one source that are to be made, by their rising numbers, and the file for each."""

    source: Source
    numbers: list[int]
    names: list[str]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Order":
        return cls(Source.from_json(values[0]), *values[1:])


def share_of(orders: Sequence[Order], host: int, hosts: int) -> list[Order]:
    """An even share of the shards. They are neighbours, so that few files are read by two hosts."""
    total, shares, passed = sum(len(order.numbers) for order in orders), [], 0
    for source, numbers, names in orders:
        own = slice(*(max(0, math.ceil(total * edge / hosts) - passed) for edge in (host, host + 1)))
        if numbers[own]:
            shares.append(Order(source, numbers[own], names[own]))
        passed += len(numbers)
    return shares


class _Encoder(NamedTuple):
    tokenizer: Tokenizer
    config: Config
    reader: Reader

    def __call__(self, shard: Shard, content: Content) -> tuple[bytes, int]:
        source, given = shard.source, content.read(self.reader)
        facts = {"stamp": source.stamp, "in_place": bool(source.token_file)}
        return encode_shard(given, source.has_answers, self.tokenizer, self.config, str(shard), **facts)


_own: list[_Encoder] = []  # In a worker.


def _start_worker(encoder: _Encoder, parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    _own.append(encoder)


def _work(shard: Shard, content: Content) -> tuple[bytes, int]:
    return _own[0](shard, content)


_Task = tuple[Shard, str, Content]
_Made = tuple[Shard, str, tuple[bytes, int]]


def _in_workers(tasks: Iterator[_Task], encoder: _Encoder, jobs: int) -> Iterator[_Made]:
    # Unlike the standard library's pool, loky's neither forks JAX's threads nor runs the caller's script again.
    from joblib.externals import loky

    light = _Encoder(dataclasses.replace(encoder.tokenizer), encoder.config, Reader(encoder.reader.options, quiet=True))
    one_thread = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(jobs, initializer=_start_worker, initargs=(light, os.getpid()), env=one_thread)
    running: dict[Any, tuple[Shard, str]] = {}
    try:
        while True:
            for shard, name, content in itertools.islice(tasks, 2 * jobs - len(running)):  # Each has one in hand.
                running[pool.submit(_work, shard, content)] = shard, name
            if not running:
                return
            for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                yield *running.pop(future), future.result()
    except loky.BrokenProcessPool:
        cause = "A process that was tokenizing died, perhaps for lack of memory."
        raise UserError(cause, "Run the command again, or run `prepare` with fewer --jobs.") from None
    finally:
        pool.shutdown(kill_workers=bool(running))


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def make_shards(orders: Sequence[Order], tokenizer: Tokenizer, config: Config, reader: Reader, jobs: int = 0) -> None:
    """In at most `jobs` processes, or else in one for each core."""
    shards = [Shard(order.source, number) for order in orders for number in order.numbers]
    tasks = (
        (Shard(source, number), name, content)
        for source, numbers, names in orders
        for number, name, content in zip(
            numbers, names, contents(source, numbers, reader, config.model.has_encoder), strict=True
        )
    )
    encoder, jobs = _Encoder(tokenizer, config, reader), min(jobs or usable_cores(), usable_cores(), len(shards))
    is_large = sum(shard.fill for shard in shards) > _WORTH_WORKERS
    if is_large and usable_cores() > 1 and jobs:
        made = _in_workers(tasks, encoder, jobs)
    else:
        made = ((shard, name, encoder(shard, content)) for shard, name, content in tasks)
    total, done, tokens = sum(shard.text_bytes for shard in shards), 0.0, 0
    began = told = time.monotonic()
    with contextlib.closing(ProgressBar(total)) as bar, contextlib.closing(made):  # type: ignore[type-var]
        for number, (shard, name, (content, count)) in enumerate(made, 1):
            write_whole(name, content)
            done, tokens, now = done + shard.text_bytes, tokens + count, time.monotonic()
            left = duration(max(0, total - done) * (now - began) / max(done, 1))
            text = f"{number:,} of {len(shards):,} shards, about {_size(done)} of {_size(total)}, {tokens:,} tokens"
            bar.update(done, f"{text}, {left} left")
            if is_large and (number == len(shards) or (not bar.is_shown and now > told + _SECONDS_BETWEEN_LINES)):
                logger.info(f"Tokenized {text}, {left} left.")
                told = now
