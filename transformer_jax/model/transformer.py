"""The whole model (Vaswani et al. 2017, figure 1). Without encoder layers it is a GPT."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from transformer_jax.config import ModelConfig
from transformer_jax.errors import UserError
from transformer_jax.model.declarations import declare
from transformer_jax.model.initializers import table_initializer
from transformer_jax.model.inputs import Cache, Gates, Memory, Sequences, Stream
from transformer_jax.model.stack import Stack
from transformer_jax.ops import quantization
from transformer_jax.ops.dropout import RowKeys, fold
from transformer_jax.ops.losses import Output, output_logits

Ablation = dict[str, Gates]  # By stack: "encoder", "decoder".
_TABLE_AXES = "vocab", "embed"


class Transformer(nn.Module):
    """Maps target tokens, and source tokens if it has an encoder, to the logits of each next token.

    >>> from transformer_jax.model import init_parameters, to_variables
    >>> config = ModelConfig(encoder_layers=0, decoder_layers=1, d_model=8, d_ff=8, num_heads=2, vocab_size=10)
    >>> variables = to_variables(init_parameters(config, seed=0), config)
    >>> Transformer(config).apply(variables, Sequences.from_lists([[1, 2, 3]])).shape
    (1, 3, 10)
    """

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        if not config.vocab_size or (config.positions == "learned" and not config.max_positions):
            raise UserError(
                "The model does not know the sizes of its tables.",
                "Set vocab_size and max_positions, or use Config.sized().model.",
            )

        def table(name: str, unscaled: bool) -> Array:
            initializer = declare(table_initializer(config.init, config.base_width, unscaled), "embedding", _TABLE_AXES)
            return self.param(name, initializer, (config.vocab_size, config.d_model))

        self.tokens = table("tokens", not config.embedding_scale)
        self.matrix = self.tokens if config.tie_embeddings else table("logits", False)
        zeros = declare(nn.initializers.zeros, "bias")
        self.bias = self.param("bias", zeros, (config.vocab_size,)) if config.output_bias else None
        if config.has_encoder:
            self.encoder = Stack(config, config.encoder_layers, causal=False)
        self.decoder = Stack(config, config.decoder_layers, causal=True)

    def __call__(self, target: Sequences, source: Sequences | None = None) -> Float[Array, "batch length vocab"]:
        return self.logits(self.hidden(target, source))

    def hidden(
        self,
        target: Sequences,
        source: Sequences | None = None,
        keys: RowKeys | None = None,
        ablation: Ablation | None = None,
    ) -> Stream:
        """What the output layer is applied to. `keys`, random ones for each row, turn dropout on."""
        if (source is not None) != self.config.has_encoder:
            raise UserError(
                f"The model has {self.config.encoder_layers} encoder layers.",
                "Give it a source if, and only if, it has an encoder.",
            )
        memory = None if source is None else self.encode(source, keys, ablation)
        return self.decode(target, memory, keys=keys, ablation=ablation)[0]

    def encode(self, source: Sequences, keys: RowKeys | None = None, ablation: Ablation | None = None) -> Memory:
        gates = ablation["encoder"] if ablation else None
        return Memory(self.encoder(self._embed(source), source, fold(keys, 0), gates)[0], source.segments)

    def remember(self, source: Sequences, ablation: Ablation | None = None) -> Memory:
        """Encodes a source for decoding: its keys and values are projected once, for all steps and beams."""
        memory = self.encode(source, ablation=ablation)
        return memory._replace(layers=self.decoder.project_memory(memory.hidden))

    def decode(
        self,
        target: Sequences,
        memory: Memory | None = None,
        cache: Cache | None = None,
        visible: Bool[Array, "batch q slots"] | None = None,
        keys: RowKeys | None = None,
        ablation: Ablation | None = None,
    ) -> tuple[Stream, Cache | None]:
        """Runs the decoder on `target`, which continues `cache` if there is one.

        `visible` narrows self-attention further. Beam search uses it to keep a sentence's beams in one row.
        """
        if cache is not None and cache.tokens is not None:
            return self._read_again(target, memory, cache, ablation)
        gates = ablation["decoder"] if ablation else None
        x, cache = self.decoder(self._embed(target), target, fold(keys, 1), gates, memory, cache, visible)
        return self._scaled(x), cache

    def _read_again(
        self, new: Sequences, memory: Memory | None, cache: Cache, ablation: Ablation | None
    ) -> tuple[Stream, Cache]:
        """Decoding with no cache of the layers: the new tokens join the old ones, and the decoder runs on them all."""
        batch, slots = cache.segments.shape
        places = jnp.where(new.segments > 0, new.positions, -1)
        rows, free = jnp.arange(batch)[:, None], jnp.where(places < 0, slots, places)
        tokens = jnp.asarray(cache.tokens).at[rows, free].set(new.tokens, mode="drop")
        model, variables = self.clone(parent=None), self.variables

        def read(length: int) -> Stream:
            real = jnp.arange(length) <= places.max(-1, keepdims=True)
            text = Sequences(tokens[:, :length] * real, real.astype(jnp.int32), jnp.arange(length) * real)
            hidden, _ = model.bind(variables).decode(text, memory, ablation=ablation)
            return hidden[rows, places.clip(0)]

        short = min(slots, 32)  # Most sentences end early, and should not pay for every slot.
        hidden = jax.lax.cond(places.max() < short, lambda: read(short), lambda: read(slots))
        return hidden, cache._replace(tokens=tokens, places=None)

    def output(self) -> Output:
        cap = self.config.logit_cap
        return (self.matrix, self.bias, jnp.float32(cap)) if cap else (self.matrix, self.bias)

    def logits(self, hidden: Float[Array, "*shape d_model"]) -> Float[Array, "*shape vocab"]:
        name = "tokens" if self.config.tie_embeddings else "logits"
        small: quantization.Rounded | None = self.get_variable(quantization.COLLECTION, name)
        return output_logits(hidden, self.output(), small)

    def early_logits(self, stream: Stream) -> Float[Array, "batch length vocab"]:
        """The logits if the decoder ended at the layer whose output is `stream`."""
        return self.logits(self._scaled(self.decoder.finish(stream)))

    @nn.nowrap
    def _scaled(self, hidden: Stream) -> Stream:
        return hidden * (self.config.output_scale / self.config.width_ratio)

    def _embed(self, sequences: Sequences) -> Stream:
        config = self.config
        _check_range("Token id", sequences.tokens, config.vocab_size, "model.vocab_size")
        if config.positions == "learned":
            _check_range("Position", sequences.positions, config.max_positions, "model.max_positions")
        # Under jit nothing can be raised. There `take` answers an id beyond the table with NaN, not with its last row.
        x = jnp.take(self.tokens, sequences.tokens, axis=0)
        return x * config.base_width**0.5 if config.embedding_scale else x


def _check_range(what: str, indices: Array, size: int, field: str) -> None:
    if not isinstance(indices, jax.core.Tracer):
        values = np.asarray(indices)
        outside = values[(values < 0) | (values >= size)]
        if outside.size:
            raise UserError(f"{what} {outside[0]} is outside its table.", f"Keep it below {field}={size}.")
