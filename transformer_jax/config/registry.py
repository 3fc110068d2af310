"""Every component by kind and name. Built-in ones are known from their files, and imported only when they are used."""

import dataclasses
import functools
import importlib
import inspect
import logging
import math
import os
import pathlib
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from transformer_jax.config.fields import Affects, Setting, require
from transformer_jax.config.plugins import Plugin, is_ours, plugin_at
from transformer_jax.config.signatures import REQUIRED, Argument, arguments_of, definitions_in
from transformer_jax.errors import UserError, suggest

logger = logging.getLogger(__name__)

Code = TypeVar("Code", bound=Callable[..., Any])

MODEL_KINDS = ("attention", "mlp", "activation", "norm", "positions", "block", "adapter")
TRAIN_KINDS = ("optimizer", "schedule", "objective")
KINDS = (*MODEL_KINDS, *TRAIN_KINDS, "metric", "tracker")
_AFFECTS = {"adapter": Affects.TRAINING, "metric": Affects.SCORES, "tracker": Affects.NOTHING}
_GROUP_NAMES = ("model", "data", "train", "decode", "parallel", "components")
_NEVER_SETTINGS = ("config", "learning_rate")
# No plugin may replace these. The list never grows: a later built-in gives way to a plugin that had its name first.
_RESERVED = """
    dot_product dense sequential relu gelu gelu_tanh silu reglu geglu geglu_tanh swiglu layer rms sinusoidal
    learned rotary alibi relative none adam adamw muon inverse_sqrt cosine linear constant cross_entropy bleu
    chrf perplexity bits_per_byte
"""


@dataclasses.dataclass(frozen=True)
class Component:
    """A function or a class, with what can be known of it without calling it.

    Attributes:
      place: its file and line.
      inputs: the arguments that it asks for by name.
      settings: its arguments with a plain default, by the names of their flags.
      plugin: None if it is built in.
    """

    kind: str
    name: str
    summary: str
    place: tuple[str, int]
    inputs: tuple[str, ...]
    settings: dict[str, Setting]
    plugin: Plugin | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r} ({self.place[0]}, line {self.place[1]})"

    @property
    def code(self) -> Any:
        if (key := (self.kind, self.name, bool(self.plugin))) not in _CODE:
            importlib.import_module(f"transformer_jax.components.{pathlib.Path(self.place[0]).stem}")
        return _CODE[key]

    def own(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Its keyword arguments, from settings by the names of their flags."""
        return {flag.partition(".")[2]: settings.get(flag, one.default) for flag, one in self.settings.items()}

    def call(self, settings: Mapping[str, Any], offered: Mapping[str, Any], **more: Any) -> Any:
        """Calls it with its settings, and with those of the offered values that it asks for."""
        for name in self.inputs:
            remedy = f"Give it a default, which makes it a flag, or ask for one of: {', '.join(offered)}."
            require(name in offered, f"The {self} takes {name!r}, which nothing supplies.", remedy)
        return self.code(**{name: offered[name] for name in self.inputs}, **self.own(settings), **more)


_CODE: dict[tuple[str, str, bool], Any] = {}
_PLUGGED: dict[tuple[str, str], Component] = {}
ON_REDEFINITION: list[Callable[[], None]] = []  # Each forgets what was derived from a component's earlier code.


def _described(
    kind: str, name: str, place: tuple[str, int], doc: str, arguments: list[Argument], plugin: Plugin | None = None
) -> Component:
    affects = _AFFECTS.get(kind, Affects.FUNCTION if kind in MODEL_KINDS else Affects.TRAINING)
    inputs, settings = [], {}
    for argument, default, choices in arguments:
        if default is REQUIRED or argument in _NEVER_SETTINGS:
            inputs.append(argument)
        elif type(default) in (bool, int, float, str):
            told = re.search(rf"^( +){argument}: (.+(?:\n\1 +.+)*)", doc, re.MULTILINE)
            help = " ".join(told[2].split()) if told else f"Of the {kind} {name}."
            per_layer = kind in MODEL_KINDS and (bool(choices) or not isinstance(default, str))
            settings[f"{name}.{argument}"] = Setting(
                default, help, affects, choices, low=-math.inf, per_layer=per_layer, shared=kind == "metric"
            )
    return Component(kind, name, " ".join(doc.split("\n\n")[0].split()), place, tuple(inputs), settings, plugin)


@functools.cache
def _built_in() -> dict[tuple[str, str], Component]:
    paths = sorted((pathlib.Path(__file__).parents[1] / "components").glob("[a-z]*.py"))
    return {
        (kind, name): _described(kind, name, (os.fspath(path), line), doc, arguments)
        for path in paths
        for kind, name, line, doc, arguments in definitions_in(path)
    }


def every(*kinds: str) -> list[Component]:
    """The components of these kinds, or of all."""
    known = (_built_in() | _PLUGGED).values()
    return [component for kind in kinds or KINDS for component in known if component.kind == kind]


def lookup(kind: str, name: str) -> Component | None:
    return _PLUGGED.get((kind, name)) or _built_in().get((kind, name))


def find(kind: str, name: str, field: str = "") -> Component:
    if (component := lookup(kind, name)) is None:
        advice = suggest(name, [one.name for one in every(kind)], show=99)
        raise UserError(
            f"{field or f'The {kind}'} cannot be {name!r}.", f"{advice} For one of your own, add --plugin=FILE.py."
        )
    return component


def settings_of(*kinds: str) -> dict[str, Setting]:
    return {flag: one for component in every(*kinds) for flag, one in component.settings.items()}


def add(new: Component, code: Any) -> None:
    assert new.plugin
    if old := lookup(new.kind, new.name):
        # Running a notebook's cell again, or reloading a module, redefines a component. So may an equal copy.
        again = old.plugin and (old.plugin.spec == new.plugin.spec or old.plugin.digest == new.plugin.digest)
        if gives_way := not old.plugin and new.name not in _RESERVED.split():
            logger.warning(f"The {new} takes the place of the built-in one of that name.")
        require(again or gives_way, f"The {new} has the name of the {old}.", "Give it another name.")
        for forget in ON_REDEFINITION:
            forget()
    for other in every():
        if other is not old and (both := other.settings.keys() & new.settings.keys()):
            raise UserError(f"The {new} and the {other} both have the flag --{min(both)}.", "Give one another name.")
    _PLUGGED[new.kind, new.name], _CODE[new.kind, new.name, True] = new, code


def register(kind: str, name: str) -> Callable[[Code], Code]:
    """A decorator that makes a function or a Flax module the component `name` of its kind.

    Each of its arguments or fields whose default is a number, a switch or a text becomes the flag `--NAME.ARGUMENT`.
    """
    require(kind in KINDS, f"There is no kind of component {kind!r}.", suggest(str(kind), KINDS))
    require(
        isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) and name not in _GROUP_NAMES,
        f"A component cannot be called {name!r}.",
        f"Begin with a letter, go on with letters, digits and _, and avoid {', '.join(_GROUP_NAMES)}.",
    )
    frame = sys._getframe(1)
    place = frame.f_code.co_filename, frame.f_lineno
    plugin = None if is_ours(place[0]) else plugin_at(frame)

    def decorate(code: Code) -> Code:
        if kind in MODEL_KINDS and kind != "activation":
            base = "components.Positions" if kind == "positions" else "nn.Module"
            is_module = isinstance(code, type) and hasattr(code, "rotate" if kind == "positions" else "sow")
            require(is_module, f"The {kind} {name!r} is not a Flax module.", f"Make it a subclass of {base}.")
        if plugin:
            doc = inspect.cleandoc(code.__doc__ or "")
            doc = "" if doc.startswith(f"{getattr(code, '__name__', '')}(") else doc  # What a dataclass makes up.
            add(_described(kind, name, place, doc, arguments_of(code), plugin), code)
        else:
            _CODE[kind, name, False] = code
        return code

    return decorate
