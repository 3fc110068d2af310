"""How a setting is declared, checked and read from text."""

import dataclasses
import math
import os
import typing
from typing import Any, ClassVar, Literal, TypeVar

from transformer_jax.errors import UserError, suggest

T = TypeVar("T")
_TRUTH = {"true": True, "1": True, "on": True, "yes": True, "false": False, "0": False, "off": False, "no": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def setting(default: T, help: str, *, low: float = 0, high: float = math.inf, may_change: bool = False) -> T:
    """A config field, and so a flag. A number lies in [low, high]. `may_change` lets a resumed run differ in it."""
    metadata = {"help": help, "low": low, "high": high, "may_change": may_change}
    return dataclasses.field(default=default, metadata=metadata)


def choices(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    return typing.get_args(field.type) if typing.get_origin(field.type) is Literal else ()


def parse(name: str, field: dataclasses.Field[Any], text: str) -> Any:
    """The value that `text` stands for in this field."""
    kind: Any = type(field.default)
    try:
        return _TRUTH[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise UserError(f"{name} cannot be {text!r}.", f"Give {_KINDS[kind]}.") from None


def checked(name: str, field: dataclasses.Field[Any], value: Any) -> Any:
    """`value` in the field's own type, if the field allows it."""
    kind: Any = type(field.default)
    if kind is float and type(value) is int:
        value = float(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise UserError(f"{name} cannot be {value!r}.", f"Give {_KINDS[kind]}.")
    if choices(field) and value not in choices(field):
        raise UserError(f"{name} cannot be {value!r}.", suggest(value, choices(field)))
    low, high = field.metadata["low"], field.metadata["high"]
    if kind in (int, float) and not (low <= value <= high and math.isfinite(value)):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{name} cannot be {value}.", f"Give a number {bounds}.")
    return value


@dataclasses.dataclass(frozen=True)
class Group:
    """A set of settings whose flags share a prefix."""

    flag_prefix: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = checked(self.flag_prefix + field.name, field, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
        self.check()

    def check(self) -> None:
        """Refuses combinations that make no sense."""


def require(condition: object, cause: str, remedy: str) -> None:
    if not condition:
        raise UserError(cause, remedy)
