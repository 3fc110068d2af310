"""Sentences in, translations out."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from transformer_jax.config import DecodeConfig
from transformer_jax.data.readers.reader import normalise
from transformer_jax.data.scripts import join_sentences, split_sentences
from transformer_jax.data.tokenizers.tokenizer import Ids
from transformer_jax.decoding import beam
from transformer_jax.decoding.line_warnings import Notices
from transformer_jax.decoding.runtime import MAX_BATCH_SIZE, Runtime
from transformer_jax.decoding.scheduling import Found, Scheduler
from transformer_jax.decoding.weights import Weights
from transformer_jax.errors import UserError


class Hypothesis(NamedTuple):
    """A translation, and its log-probability divided by the length penalty."""

    text: str
    score: float


class Handling(NamedTuple):
    """What is done to a line before and after the model. `language` is the source's, for finding its sentences."""

    split_sentences: bool = False
    language: str = "en"
    keep_special_tokens: bool = False


class Translator:
    """Decodes with one model and one set of options. `batch_size` 0 suits the beam."""

    def __init__(
        self,
        runtime: Runtime,
        options: DecodeConfig,
        batch_size: int = 0,
        n_best: int = 1,
        handling: Handling | None = None,
    ) -> None:
        runtime.require_encoder(True, "translate")
        if not 1 <= n_best <= options.beam_size:
            raise UserError(f"n_best cannot be {n_best}.", f"Give a number from 1 to beam_size={options.beam_size}.")
        if not 0 <= batch_size <= MAX_BATCH_SIZE:
            raise UserError(f"batch_size cannot be {batch_size}.", f"Give a number up to {MAX_BATCH_SIZE}.")
        self.runtime, self.options, self.n_best = runtime, options, n_best
        self.handling, self._notices = handling or Handling(), Notices(runtime.tokenizer)
        # A CPU is at full speed with 64 beams, and the fewer sentences share a pool, the more alike their lengths.
        beams_at_once = 64 if jax.default_backend() == "cpu" else 128
        self.batch_size = batch_size or max(1, min(64, beams_at_once // options.beam_size))
        tokenizer = runtime.tokenizer
        banned = np.array(tokenizer.banned_ids, np.int32)
        search = options.length_offset, beam.STOPPING.index(options.early_stopping), tokenizer.other_end_ids
        self.rules = beam.Rules(tokenizer.end_id, banned, options.length_penalty, n_best, *search)

    def __call__(self, texts: Sequence[str], first_line: int = 1) -> list[list[Hypothesis]]:
        """The best translations of each line. An empty line has the one empty translation."""
        notices, how = self._notices, self.handling
        parts = [
            (line, sentence)
            for line, text in enumerate(map(normalise, texts), first_line)
            for sentence in (split_sentences(text, how.language) if how.split_sentences else [text] * bool(text))
        ]
        lines, prefixed = [line for line, _ in parts], [self.options.prefix + sentence for _, sentence in parts]
        sources = ended(self.runtime, self.runtime.tokenizer.encode(prefixed, source=True), lines)
        notices.check_input(lines, prefixed, sources, source=True)
        results = [[Hypothesis("", 0.0)] for _ in texts]
        for (line, sentence), source, found in zip(parts, sources, self.search(sources), strict=True):
            if not found:
                raise UserError(f"The model's scores for line {line} are NaN.", "Use other weights.")
            hypotheses = [Hypothesis(self._text(ids), score) for ids, score in found]
            notices.check_output(line, found[0][0], self._limit(len(source)), how.keep_special_tokens)
            notices.check_length(line, sentence, hypotheses[0].text, how.language, how.split_sentences)
            results[line - first_line] = self._continued(results[line - first_line], hypotheses)
        notices.flush()
        return results

    def _continued(self, before: list[Hypothesis], after: list[Hypothesis]) -> list[Hypothesis]:
        """The best ways to add a sentence to a line. A line's score is the sum of its sentences' scores."""
        joined = (Hypothesis(join_sentences(a.text, b.text), a.score + b.score) for a in before for b in after)
        return sorted(joined, key=lambda hypothesis: -hypothesis.score)[: self.n_best]

    def search(self, sources: Sequence[Ids]) -> list[Found]:
        """The same on ids. A source has its end token, and a result does not."""
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        # A device costs compilations of its own, so it is worth having only if it can fill its pool a few times.
        shares = min(1 if self.runtime.mesh else jax.device_count(), max(1, len(order) // (3 * self.batch_size)))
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
        return " ".join(self.runtime.tokenizer.decode(ids, self.handling.keep_special_tokens).splitlines()).strip()

    def _limit(self, source_length: int) -> int:
        return min(source_length + self.options.extra_length, self.runtime.config.model.max_positions - 1)


def encode_sources(runtime: Runtime, sentences: Sequence[str], prefix: str, first_line: int = 1) -> list[Ids]:
    encoded = runtime.tokenizer.encode([prefix + sentence for sentence in sentences], source=True)
    return ended(runtime, encoded, itertools.count(first_line))


def ended(runtime: Runtime, encoded: list[Ids], lines: Iterable[int]) -> list[Ids]:
    """Adds the end token to each sentence, and refuses one that is too long for the model."""
    limit = runtime.config.model.max_positions
    for line, ids in zip(lines, encoded, strict=False):
        if len(ids) >= limit:
            raise UserError(
                f"The text on line {line} has {len(ids) + 1:,} tokens, and the model takes at most {limit:,}.",
                "Put one sentence on each line, or translate with --split_sentences.",
            )
    return [[*ids, runtime.tokenizer.end_id] for ids in encoded]
