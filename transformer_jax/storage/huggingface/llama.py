"""Llama (Touvron et al. 2023), and the models that share its layout."""

from transformer_jax.config import ModelConfig
from transformer_jax.storage.huggingface import family
from transformer_jax.storage.huggingface.family import GATED, Family, Link, Settings, attention, linear, norm

_ROPE_SETTINGS = family.names("rope_type type rope_theta partial_rotary_factor")
_OTHER_SETTINGS = family.names("""
    rope_scaling rope_parameters rope_interleaved partial_rotary_factor pretraining_tp is_llama_config
    max_sequence_length
""")


def _read(theirs: Settings) -> Settings:
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    family.require_defaults(rope, rope_type="default", type="default", partial_rotary_factor=1)
    family.require_defaults(rope, **dict.fromkeys(rope.keys() - _ROPE_SETTINGS))
    family.require_defaults({"mlp_bias": False} | theirs, mlp_bias=theirs.get("attention_bias", False))
    family.require_defaults(theirs, rope_interleaved=False, partial_rotary_factor=1)
    return {
        "encoder_layers": 0,
        "decoder_layers": theirs["num_hidden_layers"],
        "d_model": theirs["hidden_size"],
        "d_ff": theirs["intermediate_size"],
        "num_heads": theirs["num_attention_heads"],
        "num_kv_heads": theirs.get("num_key_value_heads") or 0,
        "d_k": theirs.get("head_dim") or 0,
        "d_v": theirs.get("head_dim") or 0,
        "positions": "rotary",
        "max_positions": theirs.get("max_position_embeddings", 2048),
        "sinusoid_layout": "split",
        "position_base": rope.get("rope_theta") or theirs.get("rope_theta", 10000.0),
        "norm": "rms",
        "norm_placement": "pre",
        "norm_epsilon": theirs.get("rms_norm_eps", 1e-6),
        "activation": family.our_activation(theirs.get("hidden_act", "silu"), GATED),
        "embedding_scale": False,
        "tie_embeddings": theirs.get("tie_word_embeddings", False),
        "biases": theirs.get("attention_bias", False),
        "dropout": 0.0,
        "attention_dropout": theirs.get("attention_dropout", 0.0),
    }


def _write(config: ModelConfig) -> Settings:
    return {
        "num_hidden_layers": config.decoder_layers,
        "hidden_size": config.d_model,
        "intermediate_size": config.d_ff,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.key_size + config.key_size % 2,
        "max_position_embeddings": config.max_positions,
        "rope_theta": config.position_base,
        "rms_norm_eps": config.norm_epsilon,
        "hidden_act": family.their_activation(config, GATED),
        "attention_bias": config.biases,
        "mlp_bias": config.biases,
        "attention_dropout": config.attention_dropout,
    }


_OURS, _THEIRS = "decoder/layers", "model.layers.{n}"
_LINKS = [
    Link("tokens", "model.embed_tokens.weight"),
    Link("logits", "lm_head.weight"),
    *norm("decoder/final_norm", "model.norm"),
    *norm(f"{_OURS}/self_attention_norm", f"{_THEIRS}.input_layernorm"),
    *norm(f"{_OURS}/feed_forward_norm", f"{_THEIRS}.post_attention_layernorm"),
    *attention(f"{_OURS}/self_attention", f"{_THEIRS}.self_attn", "q_proj k_proj v_proj o_proj"),
    *linear(f"{_OURS}/feed_forward/gate", f"{_THEIRS}.mlp.gate_proj"),
    *linear(f"{_OURS}/feed_forward/up", f"{_THEIRS}.mlp.up_proj"),
    *linear(f"{_OURS}/feed_forward/down", f"{_THEIRS}.mlp.down_proj"),
]

LLAMA = Family("LlamaForCausalLM", _read, _write, _LINKS, _OTHER_SETTINGS, r".*\.rotary_emb\.inv_freq", base="model.")
