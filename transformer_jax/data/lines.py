"""Bytes to lines of text, whatever the compression, the encoding and the line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.files import is_remote, to_path

STANDARD_INPUT = "-"
MAX_LINE_CHARACTERS = 1 << 24
_BLOCK = 1 << 16
_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d(1AY|\x17rE)": bz2.open, rb"\xfd7zXZ": lzma.open}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, with which it begins.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def display_name(name: str) -> str:
    return "standard input" if name == STANDARD_INPUT else name


def read_bytes(name: str) -> Iterator[bytes]:
    """The decompressed content in blocks, each as soon as it has arrived."""
    with contextlib.ExitStack() as stack:
        stream: Any = sys.stdin.buffer if name == STANDARD_INPUT else stack.enter_context(to_path(name).open("rb"))
        if is_remote(name) or not hasattr(stream, "peek"):
            stream = io.BufferedReader(stream)
        if not (start := stream.peek(8)):
            return
        for magic, decompress in _COMPRESSIONS.items():
            if re.match(magic, start):
                stream = stack.enter_context(decompress(stream))
        try:
            yield from iter(lambda: stream.read1(_BLOCK), b"")
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"{display_name(name)} is cut off or damaged: {error}.", "Download or copy it again."
            ) from None


def _decode(name: str, encoding: str) -> Iterator[str]:
    blocks = read_bytes(name)
    first = next(blocks, b"")
    encoding = next((codec for mark, codec in _BYTE_ORDER_MARKS.items() if first.startswith(mark)), encoding)
    try:
        b"?".decode(encoding, "ignore")
    except LookupError:
        raise UserError(f"There is no text encoding {encoding!r}.", "Try utf-8, cp1252 or latin-1.") from None
    decoder = codecs.getincrementaldecoder(encoding)()
    feeds = returns = 0

    def place(before: str) -> str:
        ends = feeds + before.count("\n") or returns + before.count("\r")
        return f"{display_name(name)}, line {ends + 1},"

    for block in itertools.chain([first], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            where = place(error.object[: error.start].decode(encoding, "replace"))
            if not block:
                raise UserError(f"{where} is cut off inside a character.", "Download or copy it again.") from None
            if b"\0" not in block or "16" in encoding:
                raise UserError(
                    f"{where} is not {encoding} text: it has the byte 0x{error.object[error.start]:02x}.",
                    "Name its encoding, as in --encoding=cp1252 (--data.encoding for training).",
                ) from None
            text = block.decode(encoding, "replace")
        if "\0" in text:
            before = text.partition("\0")[0]
            raise UserError(
                f"{place(before)} has a zero byte, so the file is binary rather than text.",
                "Unpack it or save it as text. For UTF-16 with no byte-order mark, give the encoding as utf-16-le.",
            )
        feeds, returns = feeds + text.count("\n"), returns + text.count("\r")
        yield text


def read_text(name: str, encoding: str = "utf-8") -> Iterator[str]:
    """The text in blocks, with every line end as "\\n".

    A lone "\\r" ends a line only in a file that has no "\\n". Elsewhere it is a stray character, as are U+2028 and
    U+0085, and to split there would shift one side of a parallel corpus.
    """
    blocks = _decode(name, encoding)
    start = ""
    for block in blocks:
        start += block
        if "\n" in block or len(start) > _BLOCK:
            break
    line_end = re.compile(r"\r+\n" if "\n" in start else r"\r\n?")
    held = ""
    for block in itertools.chain([start], blocks):
        text = held + block
        whole = text.rstrip("\r")  # Its "\n" may be in the next block.
        held = text[len(whole) :]
        yield line_end.sub("\n", whole)
    yield "\n" * len(held)


def read_lines(name: str, encoding: str = "utf-8") -> Iterator[str]:
    """Each line without its end."""
    count, rest = 0, ""
    for block in read_text(name, encoding):
        *lines, tail = block.split("\n")
        if lines:
            lines[0], rest = rest + lines[0], ""
        rest += tail
        count += len(lines)
        # Files joined with `cat` have byte-order marks in the middle.
        yield from (line.removeprefix("\ufeff") for line in lines)
        if len(rest) > MAX_LINE_CHARACTERS:
            raise UserError(
                f"{display_name(name)}, line {count + 1}, is longer than {MAX_LINE_CHARACTERS:,} characters.",
                "Put one sentence or record on each line.",
            )
    if rest:
        yield rest
