"""What a run takes over from the model that it starts from."""

from typing import Any

from transformer_jax.config import Config
from transformer_jax.config.tree import FIELDS, describe
from transformer_jax.errors import UserError
from transformer_jax.storage.description import Bundle
from transformer_jax.storage.loading import is_pretrained, load_bundle

# These leave the weights' meaning alone, so a flag may change them.
_FREE = {f"model.{name}" for name in ("dropout", "attention_dropout", "activation_dropout", "dtype", "init")}
_FREE |= {"decode.prefix", "decode.start_prompts"}
# A preset's rate is for training from scratch, and would wipe out what a large pretrained model knows.
_GENTLE = {"train.optimizer": "adamw", "train.learning_rate": 1e-4}


def adopted_settings(config: Config, start: Bundle) -> dict[str, Any]:
    """The settings that `start` brings. They replace a preset's, and give way to a flag where they can."""
    theirs, ours = start.config.flat(), config.flat()
    fixed = [n for n, field in FIELDS.items() if n.startswith("model.") and not field.metadata["may_change"]]
    adopted = {name: theirs[name] for name in [*fixed, *sorted(_FREE), "data.tokenizer", "data.vocab_size"]}
    if conflicts := {n: (theirs[n], ours[n]) for n in adopted if n in config.explicit - _FREE and theirs[n] != ours[n]}:
        raise UserError(
            f"{config.train.init_from} brings its own architecture and tokenizer: {describe(conflicts)}.",
            "Leave those flags out.",
        )
    adopted["data.max_length"] = min(config.data.max_length, start.config.model.max_positions)
    if is_pretrained(config.train.init_from):
        adopted |= _GENTLE | {"train.warmup_steps": min(config.train.warmup_steps, config.train.steps // 10, 100)}
    return adopted


def with_adopted(config: Config, adopted: dict[str, Any]) -> Config:
    return config.override({name: value for name, value in adopted.items() if name not in config.explicit})


def as_it_will_run(config: Config) -> Config:
    """The sized config, as far as it can be known before a tokenizer is trained."""
    if config.train.init_from:
        config = with_adopted(config, adopted_settings(config, load_bundle(config.train.init_from)))
    return config.sized()
