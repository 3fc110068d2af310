"""GPT-2 (Radford et al. 2019)."""

from transformer_jax.config import ModelConfig
from transformer_jax.huggingface import family
from transformer_jax.huggingface.family import ACTIVATIONS, Family, Link, Settings, linear, norm

_SYNONYMS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_OTHER_SETTINGS = family.names("""
    scale_attn_by_inverse_layer_idx add_cross_attention reorder_and_upcast_attn n_ctx n_special predict_special_tokens
    summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout
""").union(_SYNONYMS)


def _read(theirs: Settings) -> Settings:
    family.require_defaults(theirs, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    family.require_defaults(theirs, **{synonym: theirs[name] for synonym, name in _SYNONYMS.items()})
    dropout, of_embeddings = theirs.get("resid_pdrop", 0.1), theirs.get("embd_pdrop", 0.1)
    return {
        "encoder_layers": 0,
        "decoder_layers": theirs["n_layer"],
        "d_model": theirs["n_embd"],
        "d_ff": theirs.get("n_inner") or 4 * theirs["n_embd"],
        "num_heads": theirs["n_head"],
        "positions": "learned",
        "max_positions": theirs["n_positions"],
        "norm_placement": "pre",
        "norm_epsilon": theirs.get("layer_norm_epsilon", 1e-5),
        "activation": family.our_activation(theirs.get("activation_function", "gelu_new"), ACTIVATIONS),
        "attention_scale": theirs.get("scale_attn_weights", True),
        "embedding_scale": False,
        "tie_embeddings": theirs.get("tie_word_embeddings", True),
        "dropout": dropout,
        "embedding_dropout": -1.0 if of_embeddings == dropout else of_embeddings,
        "attention_dropout": theirs.get("attn_pdrop", 0.1),
    }


def _write(config: ModelConfig) -> Settings:
    return {
        "n_layer": config.decoder_layers,
        "n_embd": config.d_model,
        "n_inner": config.d_ff,
        "n_head": config.num_heads,
        "n_positions": config.max_positions,
        "layer_norm_epsilon": config.norm_epsilon,
        "activation_function": family.their_activation(config, ACTIVATIONS),
        "scale_attn_weights": config.attention_scale,
        "resid_pdrop": config.dropout,
        "embd_pdrop": config.input_dropout,
        "attn_pdrop": config.attention_dropout,
    }


_OURS, _THEIRS = "decoder/layers", "transformer.h.{n}"
_LINKS = [
    Link("tokens", "transformer.wte.weight"),
    Link("logits", "lm_head.weight"),
    Link("decoder/positions", "transformer.wpe.weight"),
    *norm("decoder/final_norm", "transformer.ln_f"),
    *norm(f"{_OURS}/self_attention_norm", f"{_THEIRS}.ln_1"),
    *norm(f"{_OURS}/feed_forward_norm", f"{_THEIRS}.ln_2"),
    *linear(f"{_OURS}/self_attention/query", f"{_THEIRS}.attn.c_attn", transposed=False, third=0),
    *linear(f"{_OURS}/self_attention/key", f"{_THEIRS}.attn.c_attn", transposed=False, third=1),
    *linear(f"{_OURS}/self_attention/value", f"{_THEIRS}.attn.c_attn", transposed=False, third=2),
    *linear(f"{_OURS}/self_attention/output", f"{_THEIRS}.attn.c_proj", transposed=False),
    *linear(f"{_OURS}/feed_forward/up", f"{_THEIRS}.mlp.c_fc", transposed=False),
    *linear(f"{_OURS}/feed_forward/down", f"{_THEIRS}.mlp.c_proj", transposed=False),
]

GPT2 = Family(
    "GPT2LMHeadModel", _read, _write, _LINKS, _OTHER_SETTINGS, r".*\.attn\.(masked_)?bias", base="transformer."
)
