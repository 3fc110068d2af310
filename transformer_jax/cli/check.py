"""Test components for the properties that the built-in ones have, and name any that fails.

Example:
  transformer-jax check --plugin=idea.py
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from transformer_jax.cli import common
from transformer_jax.cli.flags import Flags
from transformer_jax.config import ParallelConfig, registry
from transformer_jax.config.fields import require
from transformer_jax.config.tree import all_settings
from transformer_jax.errors import suggest
from transformer_jax.files import strict_json

if TYPE_CHECKING:
    from transformer_jax.checks.running import Outcome


def define(flags: Flags) -> None:
    flags.add("only", "", "The components to test, as in attention.linear,norm.rms. Default: those of the plugins.")
    flags.add("json", False, "Print one JSON object.")
    for name in all_settings():
        if not name.startswith(("data.", "train.", "decode.", "parallel.")):
            flags.add_setting(name)


def _components(flags: Flags) -> list[registry.Component]:
    known = {f"{one.kind}.{one.name}": one for one in registry.every()}
    names = [name.strip() for name in flags.only.split(",") if name.strip()]
    for name in names:
        require(name in known, f"There is no component {name!r}.", suggest(name, known, show=99))
    chosen = [known[name] for name in names] or [one for one in known.values() if one.plugin]
    cause = "The plugin registers no component." if flags.plugin else "There is nothing to check."
    require(chosen, cause, "Give --plugin=FILE.py with a @components.register in it, or name built-in ones by --only.")
    return chosen


def _text(component: registry.Component, outcomes: Sequence["Outcome"]) -> str:
    lines = [
        f"  {'ok' if passed else 'FAILED':<7} {name}{f': {detail}' if detail else ''}"
        for name, passed, detail in outcomes
    ]
    return "\n".join([f"The {component}", *(line.replace("\n", "\n" + " " * 10) for line in lines)])


def run(flags: Flags) -> None:
    components, settings, results, failures = _components(flags), flags.settings(), [], []
    common.start(ParallelConfig(cpu_devices=2))
    from transformer_jax.checks.running import check

    for component in components:
        outcomes = check(component, settings)
        failures += [f"The {component} fails {name!r}: {detail}" for name, passed, detail in outcomes if not passed]
        results.append(
            {
                "kind": component.kind,
                "name": component.name,
                "file": component.place[0],
                "line": component.place[1],
                "passed": all(outcome.passed for outcome in outcomes),
                "properties": [outcome._asdict() for outcome in outcomes],
            }
        )
        if not flags.json:
            print(_text(component, outcomes), flush=True)
    if flags.json:
        print(strict_json({"passed": not failures, "components": results}))
    require(not failures, "\n".join(failures), "docs/components.md says what each property asks of a component.")
