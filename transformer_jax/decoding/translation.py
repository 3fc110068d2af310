"""Sentences in, translations out."""

import logging
import threading
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from transformer_jax.config import DecodeConfig
from transformer_jax.data.reading import normalise
from transformer_jax.data.tokenizers import Ids
from transformer_jax.decoding import beam
from transformer_jax.decoding.runtime import MAX_BATCH_SIZE, Runtime, Weights
from transformer_jax.decoding.scheduling import Found, Scheduler
from transformer_jax.errors import UserError

logger = logging.getLogger(__name__)


class Hypothesis(NamedTuple):
    """A translation, and its log-probability divided by the length penalty."""

    text: str
    score: float


class Translator:
    """Decodes with one model and one set of options. `batch_size` 0 suits the beam."""

    def __init__(self, runtime: Runtime, options: DecodeConfig, batch_size: int = 0, n_best: int = 1) -> None:
        runtime.require_encoder(True, "translate")
        if not 1 <= n_best <= options.beam_size:
            raise UserError(f"n_best cannot be {n_best}.", f"Give a number from 1 to beam_size={options.beam_size}.")
        if not 0 <= batch_size <= MAX_BATCH_SIZE:
            raise UserError(f"batch_size cannot be {batch_size}.", f"Give a number up to {MAX_BATCH_SIZE}.")
        self.runtime, self.options, self.n_best = runtime, options, n_best
        # A CPU is at full speed with 64 beams, and the fewer sentences share a pool, the more alike their lengths.
        beams_at_once = 64 if jax.default_backend() == "cpu" else 128
        self.batch_size = batch_size or max(1, min(64, beams_at_once // options.beam_size))
        tokenizer = runtime.tokenizer
        banned = np.array(tokenizer.banned_ids, np.int32)
        self.rules = beam.Rules(tokenizer.end_id, banned, options.length_penalty, n_best)

    def __call__(self, sentences: Sequence[str], first_line: int = 1) -> list[list[Hypothesis]]:
        """The best translations of each sentence. An empty sentence has the one empty translation."""
        sentences = [normalise(sentence) for sentence in sentences]
        sources = encode_sources(self.runtime, sentences, self.options.prefix, first_line)
        lines = [index for index, sentence in enumerate(sentences) if sentence]
        results = [[Hypothesis("", 0.0)] for _ in sentences]
        for index, found in zip(lines, self.search([sources[index] for index in lines]), strict=True):
            if not found:
                raise UserError(f"The model's scores for line {first_line + index} are NaN.", "Use other weights.")
            results[index] = [Hypothesis(self._text(ids), score) for ids, score in found]
            if len(found[0][0]) == self._limit(len(sources[index])):
                logger.warning(
                    f"Line {first_line + index}: the translation ends at its limit of {len(found[0][0])} tokens."
                )
        return results

    def search(self, sources: Sequence[Ids]) -> list[Found]:
        """The same on ids. A source has its end token, and a result does not."""
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        # A device costs compilations of its own, so it is worth having only if it can fill its pool a few times.
        shares = min(jax.device_count(), max(1, len(order) // (3 * self.batch_size)))
        abandoned = threading.Event()

        def work(weights: Weights, mine: list[Ids]) -> list[Found]:
            sentences = [(source, self._limit(len(source))) for source in mine]
            scheduler = Scheduler(self.runtime, self.rules, self.options.beam_size, self.batch_size, weights, sentences)
            return scheduler.run(abandoned)

        try:
            return self.runtime.map(work, sources, [order[share::shares] for share in range(shares)], a_device=1)
        finally:
            abandoned.set()  # Ctrl-C reaches only this thread.

    def _text(self, ids: Ids) -> str:
        return " ".join(self.runtime.tokenizer.decode(ids).splitlines()).strip()

    def _limit(self, source_length: int) -> int:
        return min(source_length + self.options.extra_length, self.runtime.config.model.max_positions - 1)


def encode_sources(runtime: Runtime, sentences: Sequence[str], prefix: str, first_line: int = 1) -> list[Ids]:
    encoded = runtime.tokenizer.encode([prefix + sentence for sentence in sentences], source=True)
    return ended(runtime, encoded, first_line)


def ended(runtime: Runtime, encoded: list[Ids], first_line: int) -> list[Ids]:
    """Adds the end token to each sentence, and refuses one that is too long for the model."""
    limit = runtime.config.model.max_positions
    for line, ids in enumerate(encoded, first_line):
        if len(ids) >= limit:
            raise UserError(
                f"The text on line {line} has {len(ids) + 1:,} tokens, and the model takes at most {limit:,}.",
                "Split it into sentences, one on each line.",
            )
    return [[*ids, runtime.tokenizer.end_id] for ids in encoded]
