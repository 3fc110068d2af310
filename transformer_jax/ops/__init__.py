"""The mathematics of the Transformer, as pure functions on arrays."""

from transformer_jax.ops.attention import (
    attention_scores,
    attention_weights,
    dot_product_attention,
    merge_heads,
    mix_values,
    split_heads,
)
from transformer_jax.ops.losses import cross_entropy, token_log_probabilities
from transformer_jax.ops.masks import causal_mask, segment_mask, window_mask
from transformer_jax.ops.norms import layer_norm, rms_norm
from transformer_jax.ops.positions import alibi_slopes, relative_buckets, rotate, sinusoids

__all__ = [
    "alibi_slopes",
    "attention_scores",
    "attention_weights",
    "causal_mask",
    "cross_entropy",
    "dot_product_attention",
    "layer_norm",
    "merge_heads",
    "mix_values",
    "relative_buckets",
    "rms_norm",
    "rotate",
    "segment_mask",
    "sinusoids",
    "split_heads",
    "token_log_probabilities",
    "window_mask",
]
