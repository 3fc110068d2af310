"""Flag files in absl's format, with quotes as in a shell.

absl's own reader would keep a value's quotes and drop the space at the end of a prefix, both in silence, and it cannot
read what Windows saves with a byte-order mark.
"""

import os
import re
import shlex
from collections.abc import Iterator

from transformer_jax.errors import UserError

_TEXTS = {"prefix", "decode.prefix", "prompt", "stop"}  # A space at the end of one of these is a part of it.


class FromFile(str):
    """An argument that knows which flag file gave it."""

    file: str


def parse_line(line: str) -> list[str]:
    """The arguments on one line of a flag file. A line that could mean two things is a ValueError.

    >>> parse_line('--prefix="to German: "  # For T5'), parse_line("--workdir=my runs "), parse_line("# A comment")
    (['--prefix=to German: '], ['--workdir=my runs'], [])
    """
    bare = re.fullmatch(r"""\s*(--?([\w.]+))(?:=|\s++(?![-#=\\]|$))(?!["'])(.*)""", line)
    if not bare:
        return [] if line.lstrip().startswith("//") else shlex.split(line.rstrip().removesuffix("\\"), comments=True)
    value = bare[3] if bare[2] in _TEXTS else re.sub(r"\s(#\s.*|\\)$", "", bare[3].rstrip()).strip()
    if unclear := re.search(r"""^\s*["'“‘]|\s(#\s|--\w|\\\s*$)""", value):
        raise ValueError(f"{unclear[0].strip()} may or may not be a part of the value")
    return [f"{bare[1]}={value}"]


def _read(name: str, within: tuple[str, ...]) -> Iterator[str]:
    from transformer_jax.data.readers.text import read_text, split_lines, without_endless_blanks

    path = os.path.realpath(os.path.expanduser(name))
    if path in within:
        raise UserError(f"The flag file {name} includes itself.", "Remove that --flagfile from it.")
    arguments: list[FromFile] = []
    for number, line in enumerate(split_lines(name, without_endless_blanks(name, read_text(name))), 1):
        try:
            arguments += map(FromFile, parse_line(line))
        except ValueError as error:
            remedy = 'Write one flag on each line, with straight quotes around its value: --name="value".'
            raise UserError(f"{name}, line {number}: {error}.", remedy) from None
    for argument in arguments:
        argument.file = name
    yield from expanded([*arguments], (*within, path))


def expanded(arguments: list[str], within: tuple[str, ...] = ()) -> Iterator[str]:
    """The arguments, with the flags of each `--flagfile` in its place."""
    rest = iter(arguments)
    for argument in rest:
        option, joined, name = argument.partition("=")
        if option not in ("--flagfile", "-flagfile"):
            yield argument
        elif not joined and not (name := next(rest, "")):
            raise UserError("--flagfile names no file.", "Write it as --flagfile=FILE.")
        elif name:
            yield from _read(name, within)
