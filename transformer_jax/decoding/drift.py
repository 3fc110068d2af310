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
_PROMPTS, _STEPS = (3, 5), 11


@functools.partial(jax.jit, static_argnums=0)
def _differences(model: Transformer, variables: Any) -> jax.Array:
    config, bound, longest = model.config, model.bind(variables), max(_PROMPTS)
    steps = max(1, min(_STEPS, config.max_positions - longest)) if config.max_positions else _STEPS
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(len(_PROMPTS), longest + steps)).tolist()
    source = Sequences.from_lists([row[:length] for row, length in zip(tokens[::-1], _PROMPTS, strict=True)])
    memory = bound.remember(source) if config.has_encoder else None
    whole = Sequences.from_lists(tokens)
    full, _ = bound.decode(whole, memory)

    # As in generation: prompts of unlike lengths, padded, and then a token at a time.
    prompts = Sequences.from_lists([row[:length] for row, length in zip(tokens, _PROMPTS, strict=True)], longest + 1)
    first, cache = bound.decode(prompts, memory, empty_cache(config, len(_PROMPTS), longest + 1 + steps))
    rows, later = np.arange(len(_PROMPTS)), np.add.outer(np.arange(steps), _PROMPTS)

    def step(cache: Any, new: Sequences) -> tuple[Any, jax.Array]:
        hidden, cache = model.bind(variables).decode(new, memory, cache)
        return cache, hidden[:, 0]

    _, rest = jax.lax.scan(step, cache, Sequences(*(x[rows, later][..., None] for x in whole)))
    in_prompts = jnp.where(prompts.segments[..., None] > 0, first - full[:, : longest + 1], 0)
    largest = [abs(in_prompts).max()[None], abs(rest - full[rows, later]).max((1, 2))]
    return jnp.concatenate(largest) / jnp.sqrt(jnp.mean(full**2))


def drift(model: Transformer, variables: Any) -> np.ndarray:
    """The largest error of cached decoding, as a share of a typical hidden value: in the prompt, then at each step."""
    with jax.default_matmul_precision("highest"):
        return np.asarray(_differences(Transformer(dataclasses.replace(model.config, dtype="float32")), variables))
