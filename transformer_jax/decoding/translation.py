"""Sentences in, translations out: batches by length, and beam search in two stages.

A batch starts with a cache that suits an ordinary translation. The few sentences that are still open when the rest
have ended go on in a smaller batch with a full-sized cache, so nobody pays for the longest.
"""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer_jax.config import DecodeConfig
from transformer_jax.data.reading import groups, normalise
from transformer_jax.data.tokenizers import Ids
from transformer_jax.decoding import beam
from transformer_jax.decoding.runtime import Runtime, Weights, bucket, by_length
from transformer_jax.errors import UserError
from transformer_jax.model.inputs import Cache, Memory, Sequences
from transformer_jax.model.transformer import Transformer, empty_cache

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 4096


class Hypothesis(NamedTuple):
    """A translation, and its log-probability divided by the length penalty."""

    text: str
    score: float


class _Search(NamedTuple):
    beams: beam.Beams
    cache: Cache
    memory: Memory


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _begin(
    model: Transformer, beams: int, steps: int, weights: Weights, source: Sequences, limits: Array, start: int
) -> _Search:
    memory = model.bind(weights.variables).remember(source, weights.ablation)
    return _Search(
        beam.begin(limits, beams, steps, start), empty_cache(model.config, len(limits), beams * steps), memory
    )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _continue(model: Transformer, weights: Weights, search: _Search, rules: beam.Rules, leave: int) -> _Search:
    def step(cache: Cache, tokens: Array, position: Array, visible: Array) -> tuple[Array, Cache | None]:
        bound = model.bind(weights.variables)
        target = Sequences(tokens, jnp.ones_like(tokens), jnp.full_like(tokens, position))
        hidden, new_cache = bound.decode(target, search.memory, cache, visible, ablation=weights.ablation)
        return bound.logits(hidden), new_cache

    return _Search(*beam.search(step, search.beams, search.cache, rules, leave), search.memory)


@functools.partial(jax.jit, static_argnums=0)
def _narrow(steps: int, search: _Search, rows: Array) -> _Search:
    cache = search.cache
    more = search.beams.tokens.shape[1] * steps - cache.segments.shape[1]
    layers = jax.tree.map(lambda x: jnp.pad(x[rows], [(0, 0), (0, 0), (0, more), (0, 0)]), cache.layers)
    segments, positions = (jnp.pad(x[rows], [(0, 0), (0, more)]) for x in (cache.segments, cache.positions))
    memory = jax.tree.map(lambda x: x[rows], search.memory)
    return _Search(beam.narrow(search.beams, rows, steps), Cache(layers, segments, positions, cache.filled), memory)


class Translator:
    """Decodes with one model and one set of options. `batch_size` 0 suits the beam."""

    def __init__(self, runtime: Runtime, options: DecodeConfig, batch_size: int = 0, n_best: int = 1) -> None:
        runtime.require_encoder(True, "translate")
        if not 1 <= n_best <= options.beam_size:
            raise UserError(f"n_best cannot be {n_best}.", f"Give a number from 1 to beam_size={options.beam_size}.")
        if not 0 <= batch_size <= MAX_BATCH_SIZE:
            raise UserError(f"batch_size cannot be {batch_size}.", f"Give a number up to {MAX_BATCH_SIZE}.")
        self.runtime, self.options, self.n_best = runtime, options, n_best
        self.batch_size = batch_size or max(1, min(64, 160 // options.beam_size))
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

    def search(self, sources: Sequence[Ids]) -> list[list[tuple[Ids, float]]]:
        """The same on ids. A source has its end token, and a result does not."""
        batches = by_length([len(source) for source in sources], self._rows)
        return self.runtime.map(functools.partial(self._batch, alone=len(sources) == 1), sources, batches)

    def _text(self, ids: Ids) -> str:
        return " ".join(self.runtime.tokenizer.decode(ids).splitlines()).strip()

    def _limit(self, source_length: int) -> int:
        return min(source_length + self.options.extra_length, self.runtime.config.model.max_positions - 1)

    def _rows(self, source_length: int) -> int:
        return max(1, self.batch_size * 128 // max(128, bucket(source_length)))  # Long lines must fit in memory too.

    def _batch(self, weights: Weights, sources: list[Ids], alone: bool) -> list[list[tuple[Ids, float]]]:
        model, width, many = self.runtime.model, bucket(len(sources[0])), self._rows(len(sources[0]))
        few, most_steps = 1 if alone else -(-many // 4), self._limit(width) + 1
        two_stages = len(sources) > few
        rows, steps = (many, min(most_steps, width + width // 4)) if two_stages else (few, most_steps)
        padding = rows - len(sources)
        limits = np.array([self._limit(len(source)) for source in sources] + [-1] * padding, np.int32)
        source = Sequences.from_lists(sources + [[]] * padding, width)
        search = _begin(model, self.options.beam_size, steps, weights, source, limits, self.runtime.start_id)
        search = _continue(model, weights, search, self.rules, few if two_stages else 0)

        tokens, scores = np.array(search.beams.finished_tokens).tolist(), np.array(search.beams.finished_scores)
        for group in groups(np.flatnonzero(~np.asarray(search.beams.done)), few):
            rest = _continue(model, weights, _narrow(most_steps, search, np.resize(group, few)), self.rules, 0).beams
            for row, *found in zip(
                group, rest.finished_tokens.tolist(), np.asarray(rest.finished_scores), strict=False
            ):
                tokens[row], scores[row] = found

        def best(row: int) -> list[tuple[Ids, float]]:
            found = zip(tokens[row][: self.n_best], scores[row].tolist(), strict=False)
            return [(ids[1 : ids.index(self.rules.end_id, 1)], score) for ids, score in found if np.isfinite(score)]

        return [best(row) for row in range(len(sources))]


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
