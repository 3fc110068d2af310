"""Marian (Junczys-Dowmunt et al. 2018), as in the opus-mt models: the paper's architecture with split sinusoids."""

from collections.abc import Iterator

from transformer_jax.config import ModelConfig
from transformer_jax.huggingface import family
from transformer_jax.huggingface.family import ACTIVATIONS, Family, Link, Settings, attention, linear, norm

_FIXED = {
    "share_encoder_decoder_embeddings": True,
    "tie_word_embeddings": True,
    "static_position_embeddings": True,
    "normalize_before": False,
    "add_final_layer_norm": False,
}
_OTHER_SETTINGS = family.names("""
    hidden_size num_hidden_layers num_attention_heads encoder_layerdrop decoder_layerdrop init_std classif_dropout
    normalize_embedding add_bias_logits extra_pos_embeddings do_blenderbot_90_layernorm force_bos_token_to_be_generated
""").union(_FIXED)


def _read(theirs: Settings) -> Settings:
    family.require_defaults(
        theirs,
        **_FIXED,
        decoder_vocab_size=theirs["vocab_size"],
        hidden_size=theirs["d_model"],
        num_hidden_layers=theirs["encoder_layers"],
        num_attention_heads=theirs["decoder_attention_heads"],
        encoder_ffn_dim=theirs["decoder_ffn_dim"],
        encoder_attention_heads=theirs["decoder_attention_heads"],
    )
    return {
        "encoder_layers": theirs["encoder_layers"],
        "decoder_layers": theirs["decoder_layers"],
        "d_model": theirs["d_model"],
        "d_ff": theirs["decoder_ffn_dim"],
        "num_heads": theirs["decoder_attention_heads"],
        "max_positions": theirs.get("max_position_embeddings", 1024),
        "sinusoid_layout": "split",
        "activation": family.our_activation(theirs.get("activation_function", "gelu"), ACTIVATIONS),
        "embedding_scale": theirs.get("scale_embedding", False),
        "output_bias": True,
        "dropout": theirs.get("dropout", 0.1),
        "attention_dropout": theirs.get("attention_dropout", 0.0),
        "activation_dropout": theirs.get("activation_dropout", 0.0),
    }


def _write(config: ModelConfig) -> Settings:
    return {
        "encoder_layers": config.encoder_layers,
        "decoder_layers": config.decoder_layers,
        "d_model": config.d_model,
        **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], config.d_ff),
        **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], config.num_heads),
        "decoder_vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_positions,
        "activation_function": family.their_activation(config, ACTIVATIONS),
        "scale_embedding": config.embedding_scale,
        "dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
        "activation_dropout": config.activation_dropout,
    }


def _stack(stack: str) -> Iterator[Link]:
    ours, theirs = f"{stack}/layers", f"model.{stack}.layers." + "{n}"
    for kind, name in (("self_attention", "self_attn"), ("cross_attention", "encoder_attn")):
        yield from attention(f"{ours}/{kind}", f"{theirs}.{name}", "q_proj k_proj v_proj out_proj")
        yield from norm(f"{ours}/{kind}_norm", f"{theirs}.{name}_layer_norm")
    yield from linear(f"{ours}/feed_forward/up", f"{theirs}.fc1")
    yield from linear(f"{ours}/feed_forward/down", f"{theirs}.fc2")
    yield from norm(f"{ours}/feed_forward_norm", f"{theirs}.final_layer_norm")


_LINKS = [
    Link("tokens", "model.shared.weight"),
    Link("logits", "lm_head.weight"),
    Link("bias", "final_logits_bias"),
    *_stack("encoder"),
    *_stack("decoder"),
]

MARIAN = Family("MarianMTModel", _read, _write, _LINKS, _OTHER_SETTINGS, base="model.")
