"""Their settings for rotary positions, in the forms of Transformers 4 and 5."""

import math

from transformer_jax.config import ModelConfig
from transformer_jax.huggingface import family
from transformer_jax.huggingface.family import Settings

NAMES = family.names("rope_theta rope_scaling rope_parameters partial_rotary_factor")

_STRETCH = {"factor": "factor", "original_max_position_embeddings": "length"}
# By their rope_type: our scheme, and our name for each of their settings.
_SCHEMES = {
    "default": ("rotary", {"partial_rotary_factor": "share"}),
    "linear": ("rotary_linear", {"factor": "factor"}),
    "llama3": ("rotary_llama3", _STRETCH | {"low_freq_factor": "low_turns", "high_freq_factor": "high_turns"}),
    "yarn": (
        "rotary_yarn",
        _STRETCH | {"beta_slow": "low_turns", "beta_fast": "high_turns", "attention_factor": "magnitude"},
    ),
}


def read(theirs: Settings, base: float, share: float = 1) -> Settings:
    """Our fields, with the scheme's own under `settings`. `base` and `share` hold unless the rope's settings say."""
    given = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    rope = {"partial_rotary_factor": share} | {name: value for name, value in given.items() if value is not None}
    kind, base = rope.pop("rope_type", rope.pop("type", "default")), rope.pop("rope_theta", base)
    if kind not in _SCHEMES:
        raise family.unsupported("rope_type =", kind)
    scheme, names = _SCHEMES[kind]
    if "original_max_position_embeddings" in names:
        length = rope.setdefault("original_max_position_embeddings", theirs["max_position_embeddings"])
        rope.setdefault("factor", theirs["max_position_embeddings"] / length)
    if kind == "yarn" and all(scales := [rope.pop(name, 0) for name in ("mscale", "mscale_all_dim")]):
        above, below = (1 + scale * math.log(rope["factor"]) / 10 for scale in scales)
        rope.setdefault("attention_factor", above / below)
    harmless: Settings = {"partial_rotary_factor": 1, "truncate": True}
    family.require_defaults(rope, **{name: harmless.get(name) for name in rope.keys() - names.keys()})
    own = {f"{scheme}.{names[name]}": value for name, value in rope.items() if name in names}
    return {"positions": scheme, "sinusoid_layout": "split", "position_base": base, "settings": own}


def write(config: ModelConfig) -> Settings:
    """As Transformers 4 has them, which 5 reads too. The share of the features that turn is the family's to say."""
    own, written = dict(config.settings), Settings(rope_theta=config.position_base)
    for kind, (scheme, names) in _SCHEMES.items():
        if scheme == config.positions != "rotary":
            values = {name: own[f"{scheme}.{ours}"] for name, ours in names.items()}
            written["rope_scaling"] = {"rope_type": kind} | {name: x for name, x in values.items() if x}
    return written
