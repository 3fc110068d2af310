"""Holds a plugin's cache against the full forward pass, which is right by definition."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.model.caches import empty_cache
from transformer_jax.model.inputs import Sequences
from transformer_jax.model.transformer import Transformer

TOLERANCE = 1e-3
_STEPS = 11


@functools.partial(jax.jit, static_argnums=(0, 2))
def _differences(model: Transformer, variables: Any, length: int) -> jax.Array:
    config, bound = model.config, model.bind(variables)
    length = min(length, config.max_positions or length)
    longest = max(5, length - _STEPS)
    lengths, steps = (3, longest), max(1, length - longest)  # Of the prompts, and of what follows each.
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(len(lengths), longest + steps)).tolist()
    source = Sequences.from_lists([row[:size] for row, size in zip(tokens[::-1], lengths, strict=True)])
    memory = bound.remember(source) if config.has_encoder else None
    whole = Sequences.from_lists(tokens)
    full, _ = bound.decode(whole, memory)

    # As in generation: prompts of unlike lengths, padded, and then a token at a time.
    prompts = Sequences.from_lists([row[:size] for row, size in zip(tokens, lengths, strict=True)], longest + 1)
    first, cache = bound.decode(prompts, memory, empty_cache(config, len(lengths), longest + 1 + steps))
    rows, later = np.arange(len(lengths)), np.add.outer(np.arange(steps), lengths)

    def step(cache: Any, new: Sequences) -> tuple[Any, jax.Array]:
        hidden, cache = model.bind(variables).decode(new, memory, cache)
        return cache, hidden[:, 0]

    _, rest = jax.lax.scan(step, cache, Sequences(*(x[rows, later][..., None] for x in whole)))
    in_prompts = jnp.where(prompts.segments[..., None] > 0, first - full[:, : longest + 1], 0)
    largest = [abs(in_prompts).max()[None], abs(rest - full[rows, later]).max((1, 2))]
    return jnp.concatenate(largest) / jnp.sqrt(jnp.mean(full**2))


def drift(model: Transformer, variables: Any, length: int = 16) -> np.ndarray:
    """The largest error of cached decoding, as a share of a typical hidden value: in the prompt, then at each step.

    A long prompt and its steps have `length` tokens together.
    """
    with jax.default_matmul_precision("highest"):
        return np.asarray(
            _differences(Transformer(dataclasses.replace(model.config, dtype="float32")), variables, length)
        )
