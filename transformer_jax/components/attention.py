"""Self-attention: `__call__(x, context)`. The additions to it are settings of one component, so that they combine."""

from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax import components
from transformer_jax.config import ModelConfig
from transformer_jax.model.attention import MultiHeadAttention
from transformer_jax.model.context import Context
from transformer_jax.model.declarations import declare
from transformer_jax.model.inputs import Stream
from transformer_jax.model.projection import Projection
from transformer_jax.ops.attention import merge_heads, split_heads


class _Blend(nn.Module):
    """λ v + (1 - λ) other, where λ = σ(x W) for each token and head."""

    config: ModelConfig

    @nn.compact
    def __call__(self, value: Array, other: Array, x: Stream) -> Array:
        heads = value.shape[1]
        share = nn.sigmoid(split_heads(Projection(self.config, heads, ("embed", "heads"), name="share")(x), heads))
        return other + share * (value - other)


@components.register("attention", "dot_product")
class DotProduct(MultiHeadAttention):
    """softmax(Q Kᵀ / √d_k) V in each head (Vaswani et al. 2017, section 3.2).

    Attributes:
      qkv_biases: biases on Q, K and V even with model.biases=false, as in Qwen2.
      score_scale: multiplies the scores in place of 1 / √d_k. 0: as model.attention_scale says.
      score_cap: the scores become cap · tanh(scores / cap), as in Gemma 2. 0: no cap.
      sinks: each head's softmax has one more, learned score, whose weight goes to no token, as in gpt-oss.
      value_residual: V becomes λ V + (1 - λ) V₁, with the first layer's values V₁ and λ = σ(x W) (Zhou et al. 2024).
      value_embeddings: the same with a learned vector for each token in place of V₁, as in modded-nanogpt.
      gate: the heads' output is multiplied by σ(x W), with one gate for each head or element (Qiu et al. 2025).
    """

    config: ModelConfig
    qkv_biases: bool = False
    score_scale: float = 0.0
    score_cap: float = 0.0
    sinks: bool = False
    value_residual: bool = False
    value_embeddings: bool = False
    gate: Literal["none", "head", "element"] = "none"

    def setup(self) -> None:
        config = self.config
        self.make_projections(config.biases or self.qkv_biases)
        zeros = declare(nn.initializers.zeros, "bias")
        self.sink_scores = self.param("sink", zeros, (config.num_heads,)) if self.sinks else None
        if self.value_residual:
            self.with_first_values = _Blend(config)
        if self.value_embeddings:
            table = declare(nn.initializers.normal(1.0), "embedding", ("vocab", "embed"))
            self.table = self.param("value_table", table, (config.vocab_size, config.kv_heads * config.value_size))
            self.with_embeddings = _Blend(config)
        if self.gate != "none":
            gates = config.num_heads * (config.value_size if self.gate == "element" else 1)
            self.output_gate = Projection(config, gates, ("embed", "heads"))

    def __call__(self, x: Stream, context: Context) -> Stream:
        query = context.rotate(self.queries(x))
        key, value = self.keys_and_values(x)
        if self.value_residual:
            value = self.with_first_values(value, context.from_first_layers("values", value)[0], x)
        if self.value_embeddings:
            embedded = jnp.take(self.table, context.tokens, axis=0).astype(x.dtype)
            value = self.with_embeddings(value, split_heads(embedded, self.config.kv_heads), x)
        key, value, mask, bias = context.kv_cache(context.rotate(key), value)
        mixed = self.attend(
            query, key, value, mask, bias, context, scale=self.score_scale, cap=self.score_cap, sinks=self.sink_scores
        )
        if self.gate != "none":
            mixed *= nn.sigmoid(split_heads(self.output_gate(x), self.config.num_heads))
        return self.output(merge_heads(context.gate_heads(mixed)))
