"""Llama (Touvron et al. 2023), and what the families that descend from it share."""

from transformer_jax.config import ModelConfig
from transformer_jax.config.fields import join_pattern
from transformer_jax.huggingface import family, rope
from transformer_jax.huggingface.family import GATED, Family, Link, Settings, attention, linear, norm

OURS, THEIRS = "decoder/layers", "model.layers.{n}"
BUFFERS = r".*\.rotary_emb\.inv_freq"
OTHER_SETTINGS = rope.NAMES | family.names("rope_interleaved pretraining_tp is_llama_config max_sequence_length")
LINKS = [
    Link("tokens", "model.embed_tokens.weight"),
    Link("logits", "lm_head.weight"),
    *norm("decoder/final_norm", "model.norm"),
    *norm(f"{OURS}/self_attention_norm", f"{THEIRS}.input_layernorm"),
    *norm(f"{OURS}/feed_forward_norm", f"{THEIRS}.post_attention_layernorm"),
    *attention(f"{OURS}/self_attention", f"{THEIRS}.self_attn", "q_proj k_proj v_proj o_proj"),
    *linear(f"{OURS}/feed_forward/gate", f"{THEIRS}.mlp.gate_proj"),
    *linear(f"{OURS}/feed_forward/up", f"{THEIRS}.mlp.up_proj"),
    *linear(f"{OURS}/feed_forward/down", f"{THEIRS}.mlp.down_proj"),
]


def read(theirs: Settings) -> Settings:
    theirs = {"max_position_embeddings": 2048} | theirs
    family.require_defaults({"mlp_bias": False} | theirs, mlp_bias=theirs.get("attention_bias", False))
    for place in (theirs, theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}):
        family.require_defaults(place, rope_interleaved=False, partial_rotary_factor=1)
    return rope.read(theirs, theirs.get("rope_theta", 10000.0)) | {
        "encoder_layers": 0,
        "decoder_layers": theirs["num_hidden_layers"],
        "d_model": theirs["hidden_size"],
        "d_ff": theirs["intermediate_size"],
        "num_heads": theirs["num_attention_heads"],
        "num_kv_heads": theirs.get("num_key_value_heads") or 0,
        "d_k": theirs.get("head_dim") or 0,
        "d_v": theirs.get("head_dim") or 0,
        "max_positions": theirs["max_position_embeddings"],
        "norm": "rms",
        "norm_placement": "pre",
        "norm_epsilon": theirs.get("rms_norm_eps", 1e-6),
        "activation": family.our_activation(theirs.get("hidden_act", "silu"), GATED),
        "embedding_scale": False,
        "tie_embeddings": theirs.get("tie_word_embeddings", False),
        "biases": theirs.get("attention_bias", False),
        "dropout": 0.0,
        "attention_dropout": theirs.get("attention_dropout") or 0.0,
    }


def write(config: ModelConfig) -> Settings:
    """All but the biases, which only some families have."""
    return rope.write(config) | {
        "num_hidden_layers": config.decoder_layers,
        "hidden_size": config.d_model,
        "intermediate_size": config.d_ff,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.key_size + config.key_size % 2,
        "max_position_embeddings": config.max_positions,
        "rms_norm_eps": config.norm_epsilon,
        "hidden_act": family.their_activation(config, GATED),
        "attention_dropout": config.attention_dropout,
    }


def write_with_biases(config: ModelConfig) -> Settings:
    return write(config) | {"attention_bias": config.biases, "mlp_bias": config.biases}


def read_windows(theirs: Settings, window: int | None, by_default: list[bool]) -> int | str:
    """`model.window`, from their `layer_types` or else from which layers the family makes local by default."""
    kinds = theirs.get("layer_types") or [("full_attention", "sliding_attention")[local] for local in by_default]
    known = {"full_attention"} | ({"sliding_attention"} if window else set())
    if len(kinds) != len(by_default) or not known.issuperset(kinds):
        raise family.unsupported("layer_types =", kinds)
    return join_pattern([window if kind == "sliding_attention" else 0 for kind in kinds])


def write_windows(config: ModelConfig) -> Settings:
    windows = [config.layer(number).window for number in range(config.decoder_layers)]
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"sliding_window": max(windows) or None, "layer_types": kinds}


LLAMA = Family("LlamaForCausalLM", read, write_with_biases, LINKS, OTHER_SETTINGS, BUFFERS, base="model.")
