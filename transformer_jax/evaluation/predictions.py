"""A language model's likeliest next token, after each token of a text."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from transformer_jax.data.tokenizers.tokenizer import Ids
from transformer_jax.decoding.runtime import Runtime, by_length, compiled
from transformer_jax.decoding.weights import Weights
from transformer_jax.model.inputs import Sequences
from transformer_jax.model.transformer import Transformer
from transformer_jax.parallel.hosts import to_host

_BATCH_TOKENS = 2048


@compiled(scores=True)
def _likeliest(model: Transformer, weights: Weights, rows: Sequences) -> Array:
    bound = model.bind(weights.variables)
    hidden = bound.hidden(rows, ablation=weights.ablation)
    return jax.lax.map(lambda row: bound.logits(row).argmax(-1), hidden)  # One row's logits at a time.


def predict(runtime: Runtime, inputs: Sequence[Ids]) -> list[np.ndarray]:
    """For each input, as many tokens as it has. All are padded to the longest, so there is one compilation."""
    length = max(map(len, inputs))
    rows = max(1, _BATCH_TOKENS // length)

    def one_batch(weights: Weights, batch: list[Ids]) -> list[np.ndarray]:
        padded = Sequences.from_lists(batch + [[]] * (rows - len(batch)), length)
        found = to_host(_likeliest(runtime.model, weights, padded))
        return [row[: len(ids)] for row, ids in zip(found, batch, strict=False)]

    return runtime.map(one_batch, inputs, by_length([*map(len, inputs)], lambda _: rows), a_device=64)
