"""Format 1 stored a config without its preset and overrides. This recognises the recipes that it may have come from."""

from typing import Any

from transformer_jax.config.tree import FIELDS, Config

_SECOND = {
    "train.steps": 2200, "train.learning_rate": 0.005, "train.muon_rate_ratio": 3.0, "train.weight_decay": 0.1,
    "train.eval_every": 550, "train.checkpoint_every": 275,
}  # fmt: skip
_FIRST = {"model.dropout": 0.15, "train.steps": 1650, "train.weight_decay": 0.05, "decode.length_penalty": 1.0}
_MULTI30K_RECIPES = _SECOND | _FIRST, _SECOND


def recipe_values(preset: str, overridden: set[str], stored: Config) -> dict[str, Any]:
    """What `stored` took from an older recipe of the preset. One value alone may have come from a flag."""
    before = stored.flat()
    for recipe in _MULTI30K_RECIPES if preset == "multi30k" else ():
        rest = {name: value for name, value in recipe.items() if name not in overridden}
        same = {name: value for name, value in rest.items() if before[name] == value}
        if len(same) > 1 and all(name in same or FIELDS[name].may_change for name in rest):
            return same
    return {}
