"""Takes the caller's components to another process: a file is imported there, and other code is pickled."""

import contextlib
import sys
from typing import NamedTuple

import cloudpickle

from transformer_jax.config import registry
from transformer_jax.config.fields import require
from transformer_jax.config.plugins import load_plugins
from transformer_jax.errors import UserError

_REMEDY = "Put it at the top level of a file of its own, and import that file or name it as a plugin."


class PackedPlugins(NamedTuple):
    """Each component comes with its pickled code, where that could be made, and whether to import its file first."""

    search_path: list[str]
    components: list[tuple[registry.Component, bytes | None, bool]]


def pack(components: list[registry.Component]) -> PackedPlugins:
    packed = []
    for one in components:
        if not one.plugin:
            continue
        # Importing the script that started the study would start it again.
        imports = bool(one.plugin.spec) and one.place[0] != getattr(sys.modules["__main__"], "__file__", None)
        imports &= "<locals>" not in getattr(one.code, "__qualname__", "")
        try:
            code = cloudpickle.dumps(one.code)
        except Exception as error:  # What pickling raises depends on the object that it meets.
            require(imports, f"The {one} cannot be sent to the study's workers: {error}.", _REMEDY)
            code = None
        packed.append((one, code, imports))
    return PackedPlugins(list(sys.path), packed)


def unpack(packed: PackedPlugins) -> None:
    sys.path += [folder for folder in packed.search_path if folder not in sys.path]
    load_plugins(dict.fromkeys(one.plugin.spec for one, _, imports in packed.components if imports and one.plugin))
    for one, code, _ in packed.components:
        if code and not getattr(registry.lookup(one.kind, one.name), "plugin", None):
            with contextlib.suppress(ImportError, AttributeError):
                registry.add(one, cloudpickle.loads(code))
        here = registry.lookup(one.kind, one.name)
        if not (here and here.plugin and one.plugin):
            raise UserError(f"The {one} did not reach the study's workers.", _REMEDY)
        require(
            here.plugin.digest == one.plugin.digest,
            f"The file of the {one} has changed since it was imported.",
            "Run the command again, or reload the module. The variants that use it are then trained anew.",
        )
