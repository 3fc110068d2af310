"""From what a user asks for to the config that runs. Training, studies and the plan all go through `resolve`."""

import dataclasses
from typing import Any, NamedTuple

from transformer_jax.config import format_1, registry
from transformer_jax.config.fields import Affects, require
from transformer_jax.config.presets import preset
from transformer_jax.config.tree import Config, describe, differences, setting_named
from transformer_jax.errors import UserError

# A preset's rate is for training from scratch, and would wipe out what a large pretrained model knows.
_GENTLE = {"train.optimizer": "adamw", "train.learning_rate": 1e-4}


class Start(NamedTuple):
    """The model that `train.init_from` names. It is `pretrained` if it comes in one of Hugging Face's formats."""

    config: Config
    pretrained: bool


@dataclasses.dataclass(frozen=True)
class Resolved:
    """A config that can run, and how it came about. A run folder stores all of it.

    Attributes:
      overrides: what the user changed in the preset. It is None where that is not known, as in format 1.
      adopted: the settings that came from the model that it started from.
    """

    config: Config
    preset: str = ""
    overrides: dict[str, Any] | None = None
    adopted: dict[str, Any] = dataclasses.field(default_factory=dict)


def overrides_of(asked: Config) -> dict[str, Any]:
    """What was set by name, and whatever else differs from the preset."""
    changed = differences(preset(asked.preset) if asked.preset else Config(), asked)
    return {name: value for name, value in asked.flat().items() if name in asked.explicit or name in changed}


def as_begun(asked: Config, stored: Resolved) -> Config:
    """`asked`, with its preset as it was when the stored work began. No flag, then or now, is touched."""
    given = set(overrides_of(asked))
    if stored.overrides is None:
        kept = format_1.recipe_values(asked.preset, given, stored.config)
    elif asked.preset and asked.preset == stored.preset:
        derived = {"model.vocab_size", "model.max_positions", *stored.adopted}
        # A component's defaults are not the preset's: a changed default is a change of code, or of a flag.
        kept = {
            name: old
            for name, (old, _) in differences(stored.config, asked).items()
            if name not in given | derived | stored.overrides.keys() and name not in registry.settings_of()
        }
    else:
        kept = {}
    return _supplied(asked, kept | {"data.text_version": stored.config.data.text_version})


def _supplied(config: Config, values: dict[str, Any]) -> Config:
    """With these values wherever the user has not given one by name."""
    changed = config.override({name: value for name, value in values.items() if name not in config.explicit})
    return dataclasses.replace(changed, explicit=config.explicit)


def _adopted(asked: Config, start: Start) -> dict[str, Any]:
    cause = f"{asked.train.init_from} brings its own tokenizer, and data.tokenizer_from names another."
    require(not asked.data.tokenizer_from, cause, "Leave out one of the two.")
    theirs, adopted = start.config.flat(), {}
    for name, value in theirs.items():
        if setting_named(name).affects == Affects.FUNCTION or setting_named(name).inherited:
            adopted[name] = value
    conflicts = {
        name: values
        for name, values in differences(start.config, asked).items()
        if name in asked.explicit and setting_named(name).affects == Affects.FUNCTION
    }
    if conflicts:
        raise UserError(
            f"{asked.train.init_from} brings its own architecture and tokenizer: {describe(conflicts)}.",
            "Leave those flags out.",
        )
    adopted["data.max_length"] = min(asked.data.max_length, start.config.model.max_positions)
    if start.pretrained:
        adopted |= _GENTLE | {"train.warmup_steps": min(asked.train.warmup_steps, asked.train.steps // 10, 100)}
    return adopted


def _refuse_strays(config: Config) -> None:
    for flag in config.explicit.intersection(config.stray_settings()):
        owner = next(one for one in registry.every() if flag in one.settings)
        if not owner.plugin and config.flat().get(flag) in (None, owner.settings[flag].default):
            continue  # It comes along when one config's `flat()` overrides another.
        group = "model" if owner.kind in registry.MODEL_KINDS else "train"
        raise UserError(
            f"{flag} is a setting of the {owner.kind} {owner.name}, which is not in use.",
            f"Add --{group}.{owner.kind}{'s' * (owner.kind == 'tracker')}={owner.name}, or leave the setting out.",
        )


def resolve(
    asked: Config, *, pieces: int = 0, start: Start | None = None, stored: Resolved | None = None, where: str = ""
) -> Resolved:
    """The config that runs. It reads no file, and nothing changes its result afterwards.

    Args:
      asked: a preset with the user's overrides.
      pieces: the size of the tokenizer. Before there is one, `data.vocab_size` stands in for it.
      start: the model to fine-tune, for a new run.
      stored: the run to resume. A setting that would make its weights mean something else is refused.
      where: that run's folder, for the message.
    """
    config = as_begun(asked, stored) if stored else asked
    adopted = _adopted(asked, start) if start else stored.adopted if stored and asked.train.init_from else {}
    config = _supplied(config, adopted)
    _refuse_strays(config)
    config = config.without_strays().sized(pieces)
    changes = differences(stored.config, config) if stored else {}
    if refused := {name: values for name, values in changes.items() if not setting_named(name).may_change}:
        raise UserError(
            f"{where or 'The folder'} holds a run with other settings: {describe(refused)}.",
            "Resume it with its own settings, or name a new --workdir.",
        )
    return Resolved(config, asked.preset, overrides_of(asked), adopted)
