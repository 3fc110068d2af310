"""The whole configuration of a run, addressed by dotted names such as `model.d_model`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformer_jax.config.fields import parse, require
from transformer_jax.config.model import ModelConfig
from transformer_jax.config.run import FILE_FIELDS, DataConfig, DecodeConfig, ParallelConfig, TrainConfig
from transformer_jax.errors import UserError, suggest

GROUPS = {
    "model": ModelConfig,
    "data": DataConfig,
    "train": TrainConfig,
    "decode": DecodeConfig,
    "parallel": ParallelConfig,
}
FIELDS = {f"{group}.{field.name}": field for group, kind in GROUPS.items() for field in dataclasses.fields(kind)}
DEFAULT_LENGTH_LIMIT = 1024


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything that decides a run.

    >>> Config().override({"model.positions": "rotary"}).model.positions
    'rotary'
    """

    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    decode: DecodeConfig = dataclasses.field(default_factory=DecodeConfig)
    parallel: ParallelConfig = dataclasses.field(default_factory=ParallelConfig)
    # The names set through `override`. A model to fine-tune supplies only the others.
    explicit: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        require(
            not self.model.max_positions or self.data.max_length <= self.model.max_positions,
            f"data.max_length={self.data.max_length} exceeds model.max_positions={self.model.max_positions}.",
            "Lower the first or raise the second.",
        )

    def override(self, changes: Mapping[str, Any]) -> "Config":
        """A copy with some fields changed. Text is parsed as it would be in a flag."""
        values = {name: parse_value(name, value) for name, value in changes.items()}
        # Files named for training replace the preset's corpus as a whole, its dev and test sets too.
        if any(values.get(f"data.{name}") for name in FILE_FIELDS if name.startswith("train")):
            values.setdefault("data.corpus", "files")
        settings = self.flat() | values
        groups: dict[str, Any] = {
            group: kind(**{field.name: settings[f"{group}.{field.name}"] for field in dataclasses.fields(kind)})
            for group, kind in GROUPS.items()
        }
        return Config(**groups, explicit=self.explicit | set(changes))

    def flat(self) -> dict[str, Any]:
        """Every field by its dotted name."""
        return {f"{group}.{name}": value for group, fields in self.to_dict().items() for name, value in fields.items()}

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {group: dataclasses.asdict(getattr(self, group)) for group in GROUPS}

    @classmethod
    def from_dict(cls, groups: Mapping[str, Mapping[str, Any]]) -> "Config":
        """The inverse of `to_dict`. A field that is absent takes its default."""
        values = {f"{group}.{name}": value for group in GROUPS for name, value in groups.get(group, {}).items()}
        return dataclasses.replace(cls().override(values), explicit=frozenset())

    def sized(self, vocab_size: int = 0) -> "Config":
        """A copy whose model knows the sizes of its tables. The vocabulary defaults to `data.vocab_size`."""
        model, length = self.model, self.data.max_length
        pieces = vocab_size or model.vocab_size or self.data.vocab_size
        require(
            not 0 < model.vocab_size < pieces,
            f"model.vocab_size={model.vocab_size} has no room for the tokenizer's {pieces} pieces.",
            "Leave it at 0, and set data.vocab_size.",
        )
        if model.positions == "learned":
            # A translation may be longer than any that was trained on; a language model keeps to its context.
            limit = max(256, 2 * length) if model.has_encoder else length
        else:
            limit = max(DEFAULT_LENGTH_LIMIT, 2 * length)
        sizes: dict[str, Any] = {
            "vocab_size": model.vocab_size or pieces,
            "max_positions": model.max_positions or limit,
        }
        return dataclasses.replace(self, model=dataclasses.replace(model, **sizes))

    @property
    def batch_rows(self) -> int:
        """Packed rows in one update. The number of devices has no say in it."""
        return max(1, self.train.batch_tokens // self.data.max_length)


def parse_value(name: str, value: Any) -> Any:
    if name not in FIELDS:
        raise UserError(f"There is no setting {name}.", suggest(name, FIELDS))
    return parse(name, FIELDS[name], value) if isinstance(value, str) else value


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The fields in which two configs differ, each with its old and its new value."""
    before, after = old.flat(), new.flat()
    return {name: (before[name], after[name]) for name in FIELDS if before[name] != after[name]}


def describe(changes: Mapping[str, tuple[Any, Any]]) -> str:
    return ", ".join(f"{name} ({old!r} there, {new!r} here)" for name, (old, new) in changes.items())
