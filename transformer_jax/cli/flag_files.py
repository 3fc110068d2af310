"""Flag files as editors save them, and as people paste them from a shell."""

import os
import re
from collections.abc import Iterator

from transformer_jax.errors import UserError

_QUOTED = re.compile(r"""(?:"(.*)"|'(.*)'|“(.*)”)(?:\s+#[^"'”]*|\s+\\)?\s*""")
_TEXTS = {"prefix", "decode.prefix", "prompt", "stop"}  # A space at the end of one of these is a part of it.


class FromFile(str):
    """An argument that a flag file gave, and that the command line may therefore overrule."""


def _unquoted(text: str) -> str | None:
    found = _QUOTED.fullmatch(text.lstrip())
    if not found:
        return None
    inside = "".join(found.groups(""))
    if found[1] is not None and re.search(r'(?<!\\)"', inside):  # As in `"Stop", he said, "now"`.
        return None
    return inside.replace('\\"', '"') if found[1] else inside


def parse_line(line: str) -> list[str]:
    """The arguments on one line of a flag file.

    >>> parse_line('--prefix="to German: "  # For T5'), parse_line("--train.steps 5 "), parse_line("# A comment")
    (['--prefix=to German: '], ['--train.steps=5'], [])
    """
    line = line.lstrip()
    if not line or line.startswith(("#", "//")):
        return []
    if (whole := _unquoted(line)) is not None:
        return [whole]
    found = re.fullmatch(r"(--?([^\s=]+))(\s*+=|\s++(?=[^-#\\]))(.*)", line)
    if not found:
        return [_bare(line)]
    value = _unquoted(found[4])
    if value is None:
        value = found[4] if found[2] in _TEXTS else _bare(found[4])
    return [f"{found[1]}={value}"]


def _bare(value: str) -> str:
    """Without the spaces around it, a comment after it, or a shell's mark that the line goes on."""
    return re.sub(r"(?<=\s)(#\s.*|\\)$", "", value.rstrip()).strip()


def _read(name: str, within: tuple[str, ...]) -> Iterator[str]:
    from transformer_jax.data.readers.text import read_text, split_lines

    path = os.path.realpath(os.path.expanduser(name))
    if path in within:
        raise UserError(f"The flag file {name} includes itself.", "Remove that --flagfile from it.")
    try:
        lines = list(split_lines(name, read_text(name)))
    except OSError as error:
        raise UserError(f"The flag file {name} cannot be read: {error.strerror}.", "Check its path.") from None
    except UserError as error:
        raise UserError(error.cause, "Save the flag file as UTF-8.") from None
    yield from expanded([FromFile(argument) for line in lines for argument in parse_line(line)], (*within, path))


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
