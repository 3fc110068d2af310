"""An arm is a variant at one size, with all that was found out about it. A run is one training of an arm."""

import dataclasses
import functools
import hashlib
import json
from typing import Any, Literal, NamedTuple

from transformer_jax.config import Config, registry
from transformer_jax.config.fields import Affects
from transformer_jax.config.resolving import Start, resolve
from transformer_jax.config.tree import FIELDS, setting_named
from transformer_jax.studies.design import Changes, Variant, slug

# What a stored config means by leaving a field out. Fingerprints leave out the same, so a new field changes none.
_ABSENT = Config.from_dict({}).flat()


class Inputs(NamedTuple):
    """What an arm reads, by its content.

    Attributes:
      texts: a hash for each file field of the training and dev sets.
      split: the one that is scored. `scored_texts` are its files' hashes, and `references` that of its target text.
      pieces: the size of the tokenizer, and `tokenizer` its hash.
      tokens: target tokens in the training set. It is 0 if a dry run did not find the corpus.
      weights: a hash of the model to `start` from.
      bleu_tokenizer: the one that was asked for, or else one that suits the script of the references.
      tasks: by metric, a hash of each task's questions.
    """

    texts: dict[str, str]
    split: str
    scored_texts: dict[str, str]
    references: str
    pieces: int
    tokenizer: str
    tokens: int
    start: Start | None = None
    weights: str = ""
    bleu_tokenizer: str = ""
    tasks: tuple[tuple[str, str], ...] = ()

    def resolved(self, config: Config) -> Config:
        return resolve(config.without_strays(), pieces=self.pieces, start=self.start).config


class Grid(NamedTuple):
    """The values of a tuned field. A search begins at `values[start]`. A list has no start: all are tried."""

    values: list[Any]
    start: int | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Arm:
    """`config` is as it is asked of training, and already has what `scaled` and `matched` changed."""

    variant: Variant
    size: float
    config: Config
    inputs: Inputs
    parameters: int
    flops_per_token: int
    scaled: Changes = dataclasses.field(default_factory=dict)
    matched: Changes = dataclasses.field(default_factory=dict)
    grids: dict[str, Grid] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def resolved(self) -> Config:
        return self.inputs.resolved(self.config)

    @property
    def tokens_a_step(self) -> int:
        return self.resolved.batch_rows * self.resolved.data.max_length

    @property
    def name(self) -> str:
        return self.variant.name + f", size {self.size:g}" * (self.size != 1)


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


def plugins_of(components: list[registry.Component]) -> dict[str, str]:
    return {f"{one.kind} {one.name}": one.plugin.digest for one in components if one.plugin}


def _settings(config: Config, least: Affects, most: Affects) -> Changes:
    return {
        name: value
        for name, value in config.flat().items()
        if least <= (setting := setting_named(name)).affects <= most
        and not setting.local
        and value != _ABSENT.get(name, setting.default)
    }


@dataclasses.dataclass(frozen=True)
class Run:
    """A `seed` is scored, a `trial` tunes, and a `timing` measures the speed. `values` change the arm's config."""

    arm: Arm
    role: Literal["seed", "trial", "timing"]
    seed: int
    values: tuple[tuple[str, Any], ...] = ()

    @property
    def place(self) -> str:
        """Its folder under `runs/`."""
        arm, tuned = self.arm, {name: value for name, value in self.values if name in self.arm.grids}
        name = {"seed": f"seed-{self.seed}", "trial": f"trial-{slug(tuned)}", "timing": "timing"}[self.role]
        return f"{arm.variant.folder}{f'-size-{arm.size:g}' * (arm.size != 1)}/{name}"

    @property
    def name(self) -> str:
        tuned = ", ".join(f"{name}={value}" for name, value in self.values if name in self.arm.grids)
        what = {"seed": f"seed {self.seed}", "trial": f"trial of {tuned}", "timing": "timing"}[self.role]
        return f"{self.arm.name}, {what}"

    @property
    def steps(self) -> int:
        return dict(self.values).get("train.steps", self.arm.config.train.steps)

    @property
    def flops(self) -> int:
        return self.arm.flops_per_token * self.arm.tokens_a_step * self.steps

    @property
    def config(self) -> Config:
        """As it is asked of training."""
        return self.arm.config.override(dict(self.values) | {"train.seed": self.seed}).without_strays()

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides its weights, but for this package's own code, which its result records."""
        return _identity(self)[0]

    @property
    def fingerprint(self) -> str:
        return digest(self.recipe)

    def scoring_fingerprint(self, name: str) -> str:
        """All that decides a metric's counts, given the weights."""
        if task := dict(self.arm.inputs.tasks).get(name):
            return digest([task, _identity(self)[1].get("decode.start_prompts")])
        metric, settings = registry.find("metric", name), _identity(self)[1]
        own = {flag: value for flag, value in settings.items() if flag in FIELDS or flag in metric.settings}
        return digest([self.arm.inputs.scored_texts, self.arm.inputs.bleu_tokenizer, own, plugins_of([metric])])


@functools.lru_cache(1 << 15)
def _identity(run: Run) -> tuple[dict[str, Any], Changes]:
    inputs = run.arm.inputs
    config = inputs.resolved(run.config)
    recipe = {
        "settings": _settings(config, Affects.STOPPING, Affects.FUNCTION),
        "texts": inputs.texts,
        "start": inputs.weights,
        "plugins": plugins_of(config.components()),
    } | ({"tokenizer": inputs.tokenizer} if config.data.tokenizer_from else {})
    return recipe, _settings(config, Affects.SCORES, Affects.SCORES)
