"""The architecture. The defaults are the paper's base model."""

import dataclasses
from typing import Any, Literal

from transformer_jax.config.fields import Group, require, setting

Positions = Literal["sinusoidal", "learned", "rotary", "alibi", "relative", "none"]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "reglu", "geglu", "geglu_tanh", "swiglu"]


@dataclasses.dataclass(frozen=True)
class ModelConfig(Group):
    """Every variant of the Transformer that this project can express."""

    flag_prefix = "model."

    encoder_layers: int = setting(6, "Encoder layers. 0 makes a decoder-only language model.", high=1024)
    decoder_layers: int = setting(6, "Decoder layers.", low=1, high=1024)
    d_model: int = setting(512, "Width of the residual stream.", low=1)
    d_ff: int = setting(2048, "Inner width of the feed-forward block.", low=1)
    num_heads: int = setting(8, "Attention heads.", low=1)
    num_kv_heads: int = setting(0, "Key/value heads, each shared by a group of query heads. 0: one for each.")
    d_k: int = setting(0, "Width of a head's queries and keys. 0: d_model / num_heads.")
    d_v: int = setting(0, "Width of a head's values. 0: d_model / num_heads.")
    vocab_size: int = setting(0, "Rows of the embedding. 0: as many as the tokenizer has pieces.")
    start_token: int = setting(-1, "The id that the decoder starts from. -1: the tokenizer's.", low=-1)

    positions: Positions = setting("sinusoidal", "How the model learns where a token is.")
    max_positions: int = setting(0, "Longest input, and rows of a learned table. 0: follows data.max_length.")
    sinusoid_layout: Literal["interleaved", "split"] = setting(
        "interleaved", "Whether a sinusoidal or rotary pair of features is (2i, 2i + 1) or (i, i + d/2)."
    )
    position_base: float = setting(10000.0, "Base of the sinusoidal and rotary wavelengths.", low=1)
    relative_buckets: int = setting(32, "Distance buckets of relative positions.", low=4)
    relative_max_distance: int = setting(128, "Distances from this one on share the last bucket.", low=2)

    norm: Literal["layer", "rms"] = setting("layer", "The normalisation.")
    norm_placement: Literal["post", "pre"] = setting("post", "After the residual sum, or before the sub-layer.")
    norm_epsilon: float = setting(1e-5, "Added to the variance in a norm.", low=1e-30)
    final_norm: Literal["auto", "on", "off"] = setting("auto", "A norm after the last layer. auto: with pre-norm.")
    activation: Activation = setting("relu", "Of the feed-forward block. The names with `glu` are gated.")
    window: int = setting(0, "Self-attention sees only tokens fewer than this many places away. 0: no limit.")
    qk_norm: bool = setting(False, "Normalise each head's queries and keys.")

    attention_scale: bool = setting(True, "Divide attention scores by sqrt(d_k).")
    embedding_scale: bool = setting(True, "Multiply embeddings by sqrt(d_model).")
    tie_embeddings: bool = setting(True, "Use the embedding as the output matrix.")
    biases: bool = setting(True, "Biases in projections and layer norms.")
    residual: bool = setting(True, "Residual connections.")
    feed_forward: bool = setting(True, "The feed-forward block.")
    output_scale: float = setting(1.0, "Multiplies the last hidden state before the output matrix.", low=1e-30)
    output_bias: bool = setting(False, "A bias on the logits.")

    dropout: float = setting(0.1, "Dropout on sub-layer outputs and embedding sums.", high=0.99)
    attention_dropout: float = setting(0.0, "Dropout on attention weights.", high=0.99)
    activation_dropout: float = setting(0.0, "Dropout inside the feed-forward block.", high=0.99)
    init: Literal["xavier", "compensated", "gpt2"] = setting(
        "xavier", "Initial weights. compensated: xavier, with each scale that is switched off folded into them."
    )

    dtype: Literal["float32", "bfloat16"] = setting("float32", "Of the computation. Weights are always float32.")
    attention_kernel: Literal["xla", "splash", "cudnn"] = setting(
        "xla", "Fused attention for training: splash on TPU, cudnn on GPU.", may_change=True
    )
    remat: bool = setting(False, "Recompute each layer in the backward pass, to save memory.", may_change=True)
    scan_layers: bool = setting(False, "Compile one layer and loop over it, for deep models.", may_change=True)

    @property
    def key_size(self) -> int:
        return self.d_k or self.d_model // self.num_heads

    @property
    def value_size(self) -> int:
        return self.d_v or self.d_model // self.num_heads

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def has_encoder(self) -> bool:
        return self.encoder_layers > 0

    @property
    def has_final_norm(self) -> bool:
        return self.norm_placement == "pre" if self.final_norm == "auto" else self.final_norm == "on"

    def spelt_out(self) -> dict[str, Any]:
        """Every field, with `0` and `auto` replaced by what they stand for."""
        sizes = {"d_k": self.key_size, "d_v": self.value_size, "num_kv_heads": self.kv_heads}
        return dataclasses.asdict(self) | sizes | {"final_norm": "on" if self.has_final_norm else "off"}

    def check(self) -> None:
        require(
            (self.d_k and self.d_v) or self.d_model % self.num_heads == 0,
            f"model.num_heads={self.num_heads} does not divide model.d_model={self.d_model}.",
            "Choose a number of heads that does, or set model.d_k and model.d_v.",
        )
        require(
            self.num_heads % self.kv_heads == 0,
            f"model.num_kv_heads={self.num_kv_heads} does not divide model.num_heads={self.num_heads}.",
            "Choose a divisor, so that the groups are of equal size.",
        )
        require(
            self.positions != "sinusoidal" or self.d_model % 2 == 0,
            f"model.positions=sinusoidal pairs features, and model.d_model={self.d_model} is odd.",
            "Choose an even width.",
        )
        require(
            self.positions != "rotary" or self.key_size % 2 == 0,
            f"model.positions=rotary pairs features, and model.d_k={self.key_size} is odd.",
            "Choose an even model.d_k.",
        )
        require(
            self.relative_max_distance > self.relative_buckets // 2,
            "model.relative_max_distance leaves no distances for the upper half of model.relative_buckets.",
            f"Raise it above {self.relative_buckets // 2}.",
        )
        require(
            self.feed_forward or not self.activation_dropout,
            "model.activation_dropout acts inside the block that model.feed_forward=false removes.",
            "Set model.activation_dropout=0.",
        )
        require(
            not self.vocab_size or self.start_token < self.vocab_size,
            f"model.start_token={self.start_token} is outside the vocabulary of {self.vocab_size}.",
            "Choose the id of a piece, or -1.",
        )
