"""A trained model's config at another context, or with its rotary positions stretched otherwise."""

from collections.abc import Mapping
from typing import Any

from transformer_jax.config import Config
from transformer_jax.config.fields import require
from transformer_jax.evaluation.likelihood import require_context


def with_context(config: Config, context: int) -> Config:
    require_context(config, context)
    positions = max(config.model.max_positions, context)
    return config.override({"data.max_length": max(context, 2), "model.max_positions": positions})


def _rotary_layers(config: Config) -> list[str]:
    """Each layer's kind of positions, with all rotary ones as one kind."""
    kinds = [
        config.model.layer(n).positions for n in range(max(config.model.encoder_layers, config.model.decoder_layers))
    ]
    return ["rotary" if kind.startswith("rotary") else kind for kind in kinds]


def with_rotary_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """`settings` has `model.positions`, `model.position_base`, or settings of rotary components."""
    if not settings:
        return config
    changed, before = config.override(settings), config.flat()
    require(
        "rotary" in _rotary_layers(config) and _rotary_layers(changed) == _rotary_layers(config),
        f"The model was trained with model.positions={config.model.positions}, which cannot be changed like this.",
        "Only rotary positions can be exchanged, for other rotary ones in the same layers.",
    )
    used = {flag for component in changed.model.components() for flag in component.settings}
    for name in settings:
        require(
            name.startswith("model.") or name in used,
            f"--{name} has no effect with model.positions={changed.model.positions}.",
            f"Add --model.positions={name.partition('.')[0]}.",
        )
    require(
        before.get("rotary.share", 1) == 1 or "rotary.share" in used,
        f"The model turns only a part of its features, and {changed.model.positions} turns all.",
        "Stretch it with --model.position_base.",
    )
    # A scaling that is new to the model starts from the context that it was trained on.
    trained = {flag for component in config.model.components() for flag in component.settings}
    lengths = [flag for flag in used - trained - settings.keys() if flag.endswith(".length")]
    return changed.override(dict.fromkeys(lengths, config.data.max_length)).without_strays()
