"""GPT-NeoX (Black et al. 2022), and so Pythia."""

from transformer_jax.config import ModelConfig
from transformer_jax.huggingface import family, rope
from transformer_jax.huggingface.family import ACTIVATIONS, Family, Link, Settings, linear, norm


def _read(theirs: Settings) -> Settings:
    theirs = {"max_position_embeddings": 2048} | theirs
    family.require_defaults(theirs, attention_bias=True)
    return rope.read(theirs, theirs.get("rotary_emb_base", 10000.0), theirs.get("rotary_pct", 0.25)) | {
        "encoder_layers": 0,
        "decoder_layers": theirs["num_hidden_layers"],
        "d_model": theirs["hidden_size"],
        "d_ff": theirs["intermediate_size"],
        "num_heads": theirs["num_attention_heads"],
        "max_positions": theirs["max_position_embeddings"],
        "block": "parallel_residual" if theirs.get("use_parallel_residual", True) else "sequential",
        "norm_placement": "pre",
        "norm_epsilon": theirs.get("layer_norm_eps", 1e-5),
        "activation": family.our_activation(theirs.get("hidden_act", "gelu"), ACTIVATIONS),
        "embedding_scale": False,
        "tie_embeddings": theirs.get("tie_word_embeddings", False),
        "dropout": theirs.get("hidden_dropout", 0.0),
        "attention_dropout": theirs.get("attention_dropout", 0.0),
    }


def _write(config: ModelConfig) -> Settings:
    return rope.write(config) | {
        "num_hidden_layers": config.decoder_layers,
        "hidden_size": config.d_model,
        "intermediate_size": config.d_ff,
        "num_attention_heads": config.num_heads,
        "max_position_embeddings": config.max_positions,
        "rotary_emb_base": config.position_base,
        "rotary_pct": dict(config.settings).get("rotary.share", 1.0),
        "use_parallel_residual": config.block == "parallel_residual",
        "layer_norm_eps": config.norm_epsilon,
        "hidden_act": family.their_activation(config, ACTIVATIONS),
        "hidden_dropout": config.dropout,
        "attention_dropout": config.attention_dropout,
        "attention_bias": True,
    }


_OURS, _THEIRS = "decoder/layers", "gpt_neox.layers.{n}"
_LINKS = [
    Link("tokens", "gpt_neox.embed_in.weight"),
    Link("logits", "embed_out.weight"),
    *norm("decoder/final_norm", "gpt_neox.final_layer_norm"),
    *norm(f"{_OURS}/self_attention_norm", f"{_THEIRS}.input_layernorm"),
    *norm(f"{_OURS}/feed_forward_norm", f"{_THEIRS}.post_attention_layernorm"),
    *(
        link
        for third, role in enumerate(("query", "key", "value"))
        for link in linear(
            f"{_OURS}/self_attention/{role}", f"{_THEIRS}.attention.query_key_value", third=third, by_head=True
        )
    ),
    *linear(f"{_OURS}/self_attention/output", f"{_THEIRS}.attention.dense"),
    *linear(f"{_OURS}/feed_forward/up", f"{_THEIRS}.mlp.dense_h_to_4h"),
    *linear(f"{_OURS}/feed_forward/down", f"{_THEIRS}.mlp.dense_4h_to_h"),
]
_BUFFERS = r".*\.attention\.((masked_)?bias|rotary_emb\.inv_freq)"

GPT_NEOX = Family(
    "GPTNeoXForCausalLM", _read, _write, _LINKS, rope.NAMES, _BUFFERS, base="gpt_neox.", output="embed_out.weight"
)
