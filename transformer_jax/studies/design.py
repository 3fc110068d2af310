"""A study: a baseline, its variants and a number of seeds, from flags or from a TOML file."""

import dataclasses
import hashlib
import itertools
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from transformer_jax.config import Config, preset
from transformer_jax.config.fields import require
from transformer_jax.config.tree import parse_value
from transformer_jax.errors import UserError, suggest
from transformer_jax.files import to_path

BASELINE = "baseline"
MAX_RUNS = 10_000
Changes = dict[str, Any]

_KEYS = {
    "title": str,
    "preset": str,
    "seeds": int,
    "primary": str,
    "grid": bool,
    "baseline": dict,
    "vary": dict,
    "variants": dict,
}
_SHARED = ("train.seed", "data.test_", "data.dev_", "decode.bleu_tokenizer")


class Variant(NamedTuple):
    name: str
    changes: Changes  # From the baseline.

    @property
    def folder(self) -> str:
        """It follows from the changes alone, so a variant can be renamed without being trained again."""
        if not self.changes:
            return BASELINE
        words = "-".join(f"{name.partition('.')[2]}-{value}" for name, value in sorted(self.changes.items()))
        digest = hashlib.sha256(json.dumps(self.changes, sort_keys=True).encode()).hexdigest()
        return f"{re.sub(r'[^A-Za-z0-9_.]+', '-', words)[:60]}-{digest[:6]}"


@dataclasses.dataclass(frozen=True)
class Study:
    """`variants` begins with the baseline. `aliases` names those that repeat another, and says which."""

    title: str
    baseline: Config
    variants: list[Variant]
    seeds: list[int]
    primary: str
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def metrics(self) -> tuple[str, ...]:
        return metrics_of(self.baseline)

    def config(self, variant: Variant, seed: int) -> Config:
        return self.baseline.override(variant.changes | {"train.seed": seed})

    def runs(self) -> list[tuple[Variant, int]]:
        """Seed by seed, so that a study cut short has some of every variant, and more seeds move no run's shard."""
        return [(variant, seed) for seed in self.seeds for variant in self.variants]


def metrics_of(config: Config) -> tuple[str, ...]:
    """The first is the primary metric by default."""
    return ("bleu", "chrf", "perplexity") if config.model.has_encoder else ("bits_per_byte", "perplexity")


def _dotted(table: Any, prefix: str = "") -> Changes:
    if not isinstance(table, dict):
        return {prefix.removesuffix("."): table}
    return {name: value for key, inner in table.items() for name, value in _dotted(inner, f"{prefix}{key}.").items()}


def read_study_file(name: str) -> dict[str, Any]:
    try:
        content = tomllib.loads(to_path(name).read_bytes().decode("utf-8-sig"))
    except (FileNotFoundError, IsADirectoryError):
        raise UserError(f"There is no study file {name!r}.", "Check the path.") from None
    except ValueError as error:
        raise UserError(f"{name} is not TOML in UTF-8: {error}.", "See experiments/ for examples.") from None
    for key, value in content.items():
        require(key in _KEYS, f"{name} has the unknown key {key!r}.", suggest(key, _KEYS))
        require(type(value) is _KEYS[key], f"In {name}, {key} cannot be {value!r}.", f"Give a {_KEYS[key].__name__}.")
    variants = {label: _dotted(changes) for label, changes in content.get("variants", {}).items()}
    return content | {key: _dotted(content.get(key, {})) for key in ("baseline", "vary")} | {"variants": variants}


def parse_vary(flags: Sequence[str]) -> dict[str, list[str]]:
    factors: dict[str, list[str]] = {}
    for flag in flags:
        field, _, values = flag.partition("=")
        require(values, f"--vary={flag} has no values.", "Write it as in --vary=model.positions=learned,rotary.")
        factors.setdefault(field.strip(), []).extend(value.strip() for value in values.split(","))
    return factors


def _label(changes: Changes) -> str:
    return ", ".join(
        f"{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in changes.items()
    )


def _meaning(config: Config) -> Changes:
    return config.flat() | {f"model.{name}": value for name, value in config.model.spelt_out().items()}


def _checked(name: str, baseline: Config, changes: Changes) -> Config:
    try:
        config = baseline.override(changes)
        config.sized()
    except UserError as error:
        raise UserError(f"The variant {name!r} is invalid. {error.cause}", error.remedy) from None
    for field in changes:
        require(not field.startswith(_SHARED), f"The variant {name!r} changes {field}.", "All runs must share that.")
    require(
        config.model.has_encoder == baseline.model.has_encoder,
        f"The variant {name!r} and the baseline are not the same kind of model.",
        "Study translation models and language models apart.",
    )
    return config


def make_study(plan: Mapping[str, Any]) -> Study:
    """From the keys of a study file. Every variant is checked here, before anything trains."""
    baseline = preset(plan.get("preset", "base")).override(plan.get("baseline", {}))
    seeds, metrics = plan.get("seeds", 3), metrics_of(baseline)
    primary = plan.get("primary") or metrics[0]
    require(primary in metrics, f"The primary metric cannot be {primary!r}.", suggest(primary, metrics))
    require(
        baseline.parallel.num_processes == 1 and not baseline.parallel.detect_cluster,
        "Each run of a study has one host.",
        "Give each host its own runs with --shard=I/N.",
    )
    factors = [
        [{field: parse_value(field, value)} for value in (values if isinstance(values, list) else [values])]
        for field, values in plan.get("vary", {}).items()
    ]
    points = (
        itertools.product(*factors)
        if plan.get("grid") and factors
        else ((one,) for factor in factors for one in factor)
    )
    varied = [{k: v for part in point for k, v in part.items()} for point in itertools.islice(points, MAX_RUNS + 1)]
    wanted = [(_label(changes), changes) for changes in varied] + list(plan.get("variants", {}).items())
    require(wanted, "The study has no variants.", "Give --vary=FIELD=A,B, or a --study file with [vary] or [variants].")
    require(
        1 <= seeds <= MAX_RUNS // len(wanted), f"The study cannot have {seeds} seeds.", f"Plan 1 to {MAX_RUNS} runs."
    )

    variants, aliases, before = [Variant(BASELINE, {})], {}, baseline.flat()
    seen = {repr(_meaning(baseline)): BASELINE}
    for name, changes in wanted:
        config = _checked(name, baseline, changes)
        if twin := seen.get(meaning := repr(_meaning(config))):
            aliases[name] = twin
            continue
        require(name not in seen.values(), f"Two variants are called {name!r}.", "Rename one.")
        seen[meaning] = name
        variants.append(
            Variant(name, {field: value for field, value in config.flat().items() if value != before[field]})
        )
    numbers = [baseline.train.seed + number for number in range(seeds)]
    return Study(plan.get("title", "Ablation study"), baseline, variants, numbers, primary, aliases)
