"""The mathematics of the Transformer, as pure functions on arrays."""

from transformer_jax.ops.attention import (
    attention_scores,
    attention_weights,
    dot_product_attention,
    merge_heads,
    mix_values,
    split_heads,
)
from transformer_jax.ops.convolution import causal_convolution
from transformer_jax.ops.losses import cross_entropy, token_log_probabilities
from transformer_jax.ops.masks import causal_mask, segment_mask, window_mask
from transformer_jax.ops.norms import layer_norm, rms_norm
from transformer_jax.ops.positions import alibi_slopes, relative_buckets, rotate, sinusoids
from transformer_jax.ops.recurrences import chunked_delta_rule, chunked_linear_attention, delta_rule, linear_attention

__all__ = [
    "alibi_slopes",
    "attention_scores",
    "attention_weights",
    "causal_convolution",
    "causal_mask",
    "chunked_delta_rule",
    "chunked_linear_attention",
    "cross_entropy",
    "delta_rule",
    "dot_product_attention",
    "layer_norm",
    "linear_attention",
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
