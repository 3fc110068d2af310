"""Warnings at the start of a run, of things that its user may not expect."""

import logging
from collections.abc import Container

from transformer_jax.config import Config
from transformer_jax.config.relevance import idle_settings
from transformer_jax.config.tree import FIELDS
from transformer_jax.model.parameters import layer_info
from transformer_jax.model.positions import acts_by
from transformer_jax.training.optimizer import learning_rate

logger = logging.getLogger(__name__)


def unheeded(config: Config) -> list[str]:
    """What the config asks of self-attention, and the chosen one never takes from its context."""
    found = {}
    for number, layer in enumerate(config.model.layers[: config.model.decoder_layers]):
        wanted = {part: f"model.positions={layer.positions}" for part in ("rotate", "bias") if acts_by(part, layer)}
        wanted |= {"mask": f"model.window={layer.window}"} if layer.window else {}
        for part in wanted.keys() - layer_info(config.model, "decoder", number).asked:
            found[
                f"{wanted[part]} has no effect on the attention {layer.attention}, which never uses context.{part}."
            ] = 0
    return list(found)


def of_settings_without_effect(config: Config, overrides: Container[str]) -> None:
    values = config.flat()
    is_plugged = any(component.plugin for component in config.train.components())
    for name, reason in idle_settings(config).items():
        # A preset's value is worth a word only to someone who may have expected their own code to honour it.
        changed = name in overrides or (is_plugged and name.startswith("train."))
        if changed and values[name] != FIELDS[name].default:
            logger.warning(f"{name}={values[name]} has no effect: {reason}.")
    if config.model.biases is True and values.get("dot_product.qkv_biases"):
        logger.warning("dot_product.qkv_biases has no effect: with model.biases, every projection has a bias.")
    for warning in unheeded(config):
        logger.warning(warning)


def of_new_length(before: Config, now: Config, step: int) -> None:
    if before.train.steps != now.train.steps:
        old, new = float(learning_rate(before, step)), float(learning_rate(now, step))
        if not 0.95 * old <= new <= 1.05 * old:
            logger.warning(
                f"With train.steps={now.train.steps}, the {now.train.schedule} schedule is laid over the new length, "
                f"so the learning rate jumps from {old:.2g} to {new:.2g}. The result is not that of a run which was "
                "planned at this length. For that, train in a new folder."
            )
