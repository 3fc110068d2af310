"""List the components that there are, with their own settings.

Example:
  transformer-jax components --plugin=idea.py
"""

from typing import Any

from transformer_jax.cli.flags import Flags
from transformer_jax.config import registry
from transformer_jax.config.fields import as_text
from transformer_jax.config.tree import FIELDS
from transformer_jax.files import strict_json


def define(flags: Flags) -> None:
    flags.add("json", False, "Print one JSON object.")


def _described(component: registry.Component) -> dict[str, Any]:
    settings = {
        flag: {"default": one.default, "choices": one.choices, "help": one.help}
        for flag, one in component.settings.items()
    }
    plugin = component.plugin and (component.plugin.spec or component.plugin.name)
    return {"summary": component.summary, "plugin": plugin, "settings": settings}


def run(flags: Flags) -> None:
    listing = {kind: {one.name: _described(one) for one in registry.every(kind)} for kind in registry.KINDS}
    if flags.json:
        print(strict_json(listing))
        return
    chosen_by = {field.kind: f"--{name}" for name, field in FIELDS.items()} | {"tracker": "--train.trackers"}
    for kind, components in listing.items():
        print(f"{kind}, chosen by {chosen_by.get(kind, '--primary or --metrics in a study')}")
        for name, one in components.items():
            print(f"  {name:<15} {one['summary']}".rstrip() + (f" [{one['plugin']}]" if one["plugin"] else ""))
            for flag, setting in one["settings"].items():
                choices = f" (or {', '.join(x for x in setting['choices'] if x != setting['default'])})"
                print(f"  {'':<15} --{flag}={as_text(setting['default'])}" + choices * bool(setting["choices"]))
