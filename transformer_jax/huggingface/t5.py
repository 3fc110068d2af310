"""T5 (Raffel et al. 2020), with the gated, untied v1.1 and Flan."""

from collections.abc import Iterator

from transformer_jax.config import ModelConfig
from transformer_jax.huggingface import family
from transformer_jax.huggingface.family import (
    ACTIVATIONS,
    GATED,
    Family,
    Link,
    Settings,
    attention,
    linear,
    norm,
)

_SYNONYMS = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
_OTHER_SETTINGS = family.names("dense_act_fn is_gated_act scale_decoder_outputs initializer_factor n_positions")
_DROPOUTS = ("dropout", "attention_dropout", "activation_dropout", "output_dropout")
_BUFFERS = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"


def _read(theirs: Settings) -> Settings:
    gated, _, name = theirs.get("feed_forward_proj", "relu").rpartition("-")
    name = theirs.get("dense_act_fn") or ("gelu_new" if gated and name == "gelu" else name)
    gated = theirs.get("is_gated_act", gated)
    family.require_defaults(theirs, **{synonym: theirs[name] for synonym, name in _SYNONYMS.items()})
    # Older files say that the output is scaled by saying that it is tied.
    scaled = theirs.get("scale_decoder_outputs", theirs.get("tie_word_embeddings", True))
    return {
        "encoder_layers": theirs["num_layers"],
        "decoder_layers": theirs.get("num_decoder_layers") or theirs["num_layers"],
        "d_model": theirs["d_model"],
        "d_ff": theirs["d_ff"],
        "num_heads": theirs["num_heads"],
        "d_k": theirs["d_kv"],
        "d_v": theirs["d_kv"],
        "positions": "relative",
        "max_positions": 1024,
        "relative_buckets": theirs.get("relative_attention_num_buckets", 32),
        "relative_max_distance": theirs.get("relative_attention_max_distance", 128),
        "norm": "rms",
        "norm_placement": "pre",
        "norm_epsilon": theirs.get("layer_norm_epsilon", 1e-6),
        "activation": family.our_activation(name, GATED if gated else ACTIVATIONS),
        "attention_scale": False,
        "embedding_scale": False,
        "biases": False,
        "output_scale": theirs["d_model"] ** -0.5 if scaled else 1.0,
        **dict.fromkeys(_DROPOUTS, theirs.get("dropout_rate", 0.1)),
    }


def _write(config: ModelConfig) -> Settings:
    gated = config.activation in GATED.values()
    name = family.their_activation(config, GATED if gated else ACTIVATIONS)
    return {
        "num_layers": config.encoder_layers,
        "num_decoder_layers": config.decoder_layers,
        "d_model": config.d_model,
        "d_ff": config.d_ff,
        "num_heads": config.num_heads,
        "d_kv": config.key_size,
        "relative_attention_num_buckets": config.relative_buckets,
        "relative_attention_max_distance": config.relative_max_distance,
        "layer_norm_epsilon": config.norm_epsilon,
        # Their `gated-gelu` is the tanh form, so the exact one has no name, and reading this back refuses it.
        "feed_forward_proj": f"gated-{name.removesuffix('_new')}" if gated else name,
        "dropout_rate": config.dropout,
    }


def _stack(stack: str) -> Iterator[Link]:
    ours, block = f"{stack}/layers", stack + ".block.{n}.layer"
    last = f"{block}.{2 if stack == 'decoder' else 1}"
    yield Link(f"{stack}/positions", f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight")
    yield from norm(f"{stack}/final_norm", f"{stack}.final_layer_norm")
    yield from norm(f"{ours}/self_attention_norm", f"{block}.0.layer_norm")
    yield from attention(f"{ours}/self_attention", f"{block}.0.SelfAttention", "q k v o")
    yield from norm(f"{ours}/cross_attention_norm", f"{block}.1.layer_norm")
    yield from attention(f"{ours}/cross_attention", f"{block}.1.EncDecAttention", "q k v o")
    yield from norm(f"{ours}/feed_forward_norm", f"{last}.layer_norm")
    yield from linear(f"{ours}/feed_forward/gate", f"{last}.DenseReluDense.wi_0")
    yield from linear(f"{ours}/feed_forward/up", last + ".DenseReluDense.wi{_1}")
    yield from linear(f"{ours}/feed_forward/down", f"{last}.DenseReluDense.wo")


_LINKS = [Link("tokens", "shared.weight"), Link("logits", "lm_head.weight"), *_stack("encoder"), *_stack("decoder")]

T5 = Family("T5ForConditionalGeneration", _read, _write, _LINKS, _OTHER_SETTINGS.union(_SYNONYMS), _BUFFERS)
