"""Users' files of components: importing them, and remembering exactly which code was imported."""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.util
import linecache
import marshal
import os
import pathlib
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any

from transformer_jax.errors import UserError

_PACKAGE = pathlib.Path(__file__).resolve().parents[1]
_USERS_FILES: set[str] = set()  # As tracebacks name them.
_IMPORTED: dict[pathlib.Path, bytes] = {}  # The content of each file when it last registered a component.


@dataclasses.dataclass(frozen=True)
class Plugin:
    """The code that registered a component, as it was at that moment.

    Attributes:
      spec: what `--plugin` takes to import it again. It is empty for a notebook's cell, which has no file.
      files: the content by relative name, its own file first, and then the files beside it that it imports.
    """

    spec: str
    files: tuple[tuple[str, bytes], ...] = dataclasses.field(repr=False)

    @property
    def name(self) -> str:
        return self.files[0][0]

    @property
    def hashes(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.files}

    @property
    def digest(self) -> str:
        """Of the content alone, so that a plugin may move or be renamed. For one file, it is that file's SHA-256."""
        first, *others = self.hashes.values()
        return hashlib.sha256("".join([first, *sorted(others)]).encode()).hexdigest() if others else first


def _neighbours(names: dict[str, Any], root: pathlib.Path, prefix: str, found: dict[pathlib.Path, None]) -> None:
    """Adds the files under `root` that a module with these global names has imported, and theirs in turn.

    Only modules whose names begin with `prefix` count.
    """
    for value in list(names.values()):
        is_code = isinstance(value, type | types.FunctionType)
        module = sys.modules.get(value.__module__) if is_code else value
        if isinstance(module, types.ModuleType) and str(vars(module).get("__file__")).endswith(".py"):
            path = pathlib.Path(str(module.__file__)).resolve()
            # A neighbour is what its name would find from `root`. A virtual environment under it is not.
            own = root.joinpath(*module.__name__.split("."))
            is_neighbour = path in (own.with_suffix(".py"), own / "__init__.py") and not is_ours(path)
            if is_neighbour and f"{module.__name__}.".startswith(prefix) and path not in found:
                found[path] = None
                _neighbours(vars(module), root, prefix, found)


def is_ours(path: str | pathlib.Path) -> bool:
    return pathlib.Path(path).resolve().is_relative_to(_PACKAGE)


def plugin_at(frame: types.FrameType) -> Plugin:
    """The plugin whose code is running in `frame`."""
    filename, names = frame.f_code.co_filename, frame.f_globals
    _USERS_FILES.add(filename)
    if filename != names.get("__file__") or not os.path.isfile(filename):
        source = "".join(linecache.getlines(filename)).encode()
        compiled = hashlib.sha256(marshal.dumps(frame.f_code, 2)).hexdigest()
        return Plugin("", (("cell.py", source or f"# Python kept no source of this code: {compiled}\n".encode()),))
    path, package = pathlib.Path(filename).resolve(), names.get("__package__") or ""
    root, found = path.parents[len(package.split(".")) if package else 0], {path: None}
    # Beside an installed plugin lie all the libraries, which are not its own.
    is_installed = root.name in ("site-packages", "dist-packages")
    _neighbours(names, root, f"{names['__name__'].partition('.')[0]}." if is_installed else "", found)
    files = tuple((file.relative_to(root).as_posix(), file.read_bytes()) for file in found)
    _IMPORTED[path] = files[0][1]
    return Plugin(names["__name__"] if package else os.fspath(path), files)


def blame(error: BaseException) -> UserError | None:
    """The error with the user's own file and line, if it arose in a plugin."""
    if isinstance(error, SyntaxError) and error.filename in _USERS_FILES:
        frames = [traceback.FrameSummary(error.filename, error.lineno, "<module>")]
    else:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _USERS_FILES]
    if not frames:
        return None
    what = error.cause if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    places = [f'  File "{frame.filename}", line {frame.lineno}\n    {frame.line}' for frame in frames[-3:]]
    remedy = error.remedy if isinstance(error, UserError) else "Mend that line of the plugin."
    return UserError("\n".join([what.strip().split("\n\n")[0], *places]), remedy)


@contextlib.contextmanager
def blamed() -> Iterator[None]:
    """Turns an exception inside a plugin into a mistake that the user can mend."""
    try:
        yield
    except Exception as error:
        raise blame(error) or error  # noqa: B904


def _import_file(path: pathlib.Path) -> None:
    if _IMPORTED.get(path) == path.read_bytes():
        return
    name = f"plugin_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(path)
    _USERS_FILES.add(str(path))
    sys.path.append(str(path.parent))  # For the files beside it. They come last, so that none hides a library.
    try:
        # Compiled from its text: a cached compilation misses an edit within the same second.
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        _IMPORTED.pop(path, None)
        raise
    finally:
        sys.path.remove(str(path.parent))


def load_plugins(specs: Iterable[str]) -> None:
    """Imports each file or module. A file is imported again only if it has changed."""
    for spec in specs:
        path, is_module = pathlib.Path(spec).expanduser(), all(map(str.isidentifier, spec.split(".")))
        if not is_module or spec.endswith(".py"):
            if not path.is_file():
                raise UserError(f"There is no plugin file {spec!r}.", "Name a local .py file, or an importable module.")
            with blamed():
                _import_file(path.resolve())
            continue
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            found = importlib.util.find_spec(spec)
        except ModuleNotFoundError:
            found = None
        if found is None:
            raise UserError(f"There is no module {spec!r} to import as a plugin.", "Install it, or name its .py file.")
        _USERS_FILES.add(str(found.origin))
        with blamed():
            importlib.import_module(spec)
