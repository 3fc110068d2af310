"""Opens a file as what it is: lines of plain text, or a table."""

import itertools
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from transformer_jax.config import DataConfig
from transformer_jax.data.readers import csv_files, json_files, markup
from transformer_jax.data.readers.tables import PAIR, Side, Table, plain
from transformer_jax.data.readers.text import (
    COMPRESSED_SUFFIX,
    MAX_WHOLE_CHARACTERS,
    display_name,
    flag,
    gathered,
    is_stream,
    read_text,
    split_lines,
    without_endless_blanks,
)
from transformer_jax.errors import UserError

logger = logging.getLogger(__name__)

_SUFFIXES = {"tsv": "tsv", "csv": "csv", "jsonl": "json", "ndjson": "json", "json": "json", "parquet": "parquet"}
_MARKUP = {"sgml": markup.sgml_table, "xml": markup.xml_table, "tmx": markup.tmx_table}
TABLE_KINDS = {*_SUFFIXES.values(), *_MARKUP}
_RECORD = re.compile(r'\s*\{.*"(messages|conversations|prompt|instruction|text)" *:')  # How a corpus in JSON begins.


def _by_name(name: str, options: DataConfig) -> str | None:
    if options.format != "auto":
        return options.format
    notepad = r"(\.txt)?" if options.text_version >= 3 else ""  # Notepad adds it to the name that was typed.
    found = re.search(rf"\.(\w+){notepad}{COMPRESSED_SUFFIX}", name.lower())
    return _SUFFIXES.get(found[1]) if found else None


def _tabbed_lines(start: str) -> int:
    """The number of lines at the start of a text, up to 50, if most of them have a tab between words. Otherwise 0."""
    lines = [line.strip() for line in start.split("\n", 50)[:50] if line.strip()]
    return len(lines) if sum("\t" in line for line in lines) > 0.6 * len(lines) else 0


def _by_content(name: str, start: str, options: DataConfig, columns: Mapping[Side, str]) -> str:
    if options.text_version == 1:
        return "text"
    if kind := markup.markup_kind(name, start):
        # Markup is text like any other to a language model, unless the name says that it is a test set.
        is_test_set = kind in _MARKUP and re.search(r"\.(sgml?|xml|tmx)\b", name.lower())
        return kind if is_test_set or "text" not in columns else "text"
    if options.text_version >= 3 and "text" in columns and _RECORD.match(start):
        return "json"
    return "tsv" if (any(columns.values()) or options.header != "auto") and _tabbed_lines(start) else "text"


def text_of(name: str, options: DataConfig) -> Iterator[str]:
    """A file's text in blocks. Work that began before this limit and the next goes on without them."""
    blocks = read_text(name, options.encoding)
    return without_endless_blanks(name, blocks) if options.text_version >= 3 else blocks


def memory_limit(options: DataConfig, characters: int = MAX_WHOLE_CHARACTERS) -> float:
    return characters if options.text_version >= 3 else math.inf


def _begun(name: str, options: DataConfig) -> tuple[str, Iterator[str]]:
    """How a text begins, and all of it."""
    blocks = text_of(name, options)
    start = next(blocks, "")
    return start, itertools.chain([start], blocks)


def kind_of(name: str, options: DataConfig, columns: Mapping[Side, str]) -> str | None:
    """`text`, one of `TABLE_KINDS` or the name of other markup. None for a pipe, which a look would use up."""
    if (kind := _by_name(name, options)) or is_stream(name):
        return kind
    return _by_content(name, _begun(name, options)[0], options, columns)


def open_content(name: str, options: DataConfig, columns: Mapping[Side, str]) -> Table | Iterator[str]:
    """`columns` has the sides that may come from this file, each with the column that the user named, if any."""
    kind, shown = _by_name(name, options), display_name(name)
    if kind == "parquet":
        return json_files.parquet_records(name).as_table()
    start, blocks = _begun(name, options)
    kind = kind or _by_content(name, start, options, columns)
    if kind == "json":
        return json_files.json_records(shown, start, blocks, memory_limit(options)).as_table()
    if kind in ("sgml", "xml"):
        blocks = iter(gathered(blocks, memory_limit(options), f"{shown} is a WMT file", "Split it by documents."))
    if kind in _MARKUP:
        return _MARKUP[kind](shown, blocks)
    lines = split_lines(name, blocks)
    if kind == "text":
        if is_stream(name) and start.strip() and (any(columns.values()) or options.header == "yes"):
            raise UserError(
                f"{shown} has no tabs, so it has no columns and no header.",
                f"Leave those flags out. If it is another kind of table, give {flag('format')}.",
            )
        return lines
    if kind == "tsv":
        rows = csv_files.tsv_rows(shown, lines, options)
    elif kind == "csv":
        rows = csv_files.csv_rows(shown, lines, options, columns.values())
    else:
        raise markup.other_markup(shown, kind)
    return csv_files.as_table(shown, rows, options.header, columns.values(), options.text_version)


def open_records(name: str, options: DataConfig) -> json_files.Records:
    """Each row of a table with all its fields by name. A file whose name says nothing else is read as JSON."""
    kind = _by_name(name, options)
    if kind in ("tsv", "csv") and isinstance(table := open_content(name, options, {}), Table):
        rows = ((n, dict(zip(map(plain, table.names), cells, strict=False))) for n, cells in table.rows if any(cells))
        return json_files.Records(rows, table.unit)
    if kind == "parquet":
        return json_files.parquet_records(name)
    records = json_files.json_records(display_name(name), *_begun(name, options), memory_limit(options))
    return json_files.whole_characters(display_name(name), records) if options.text_version >= 3 else records


def columns_for(options: DataConfig, *sides: Side) -> dict[Side, str]:
    return {side: options.source_column if side == "source" else options.target_column for side in sides}


def check_options(options: DataConfig, sources: Sequence[str], targets: Sequence[str], texts: Sequence[str]) -> None:
    """Refuses markup that cannot be read, and a reading option that applies to none of a command's files.

    A file that may hold both sides is among `sources` and among `targets`.
    """
    if options.text_version == 1:
        return
    everything = {name: kind_of(name, options, columns_for(options, "text")) for name in texts}
    for name in dict.fromkeys([*sources, *targets]):
        sides = [side for side, names in zip(PAIR, (sources, targets), strict=True) if name in names]
        kind = everything[name] = kind_of(name, options, columns_for(options, *sides))
        if kind and kind not in ("text", *TABLE_KINDS):
            raise markup.other_markup(name, kind)
        is_guessed_text = kind == "text" and options.format == "auto" and options.text_version >= 3
        if is_guessed_text and _tabbed_lines(_begun(name, options)[0]) > 1:
            raise UserError(
                f"{name} has tabs in its lines, so it could be a table.",
                f"Name its columns, as in --{sides[0]}_column=1. To use whole lines, give {flag('format', 'text')}.",
            )
    for option, among, needed, what in [
        ("source_column", sources, TABLE_KINDS, "a table"),
        ("target_column", [*targets, *texts], TABLE_KINDS, "a table"),
        ("header", [*everything], {"tsv", "csv"}, "a TSV or CSV file"),
        ("quotes", [*everything], {"tsv", "csv"}, "a TSV or CSV file"),
    ]:
        if getattr(options, option) in ("", "auto") or any(everything[name] in (None, *needed) for name in among):
            continue
        if not among:
            raise UserError(f"{flag(option)} cannot apply: no source is read.", f"Use {flag('target_column')}.")
        raise UserError(
            f"{flag(option)} cannot apply: it is for {what}, which {display_name(among[0])} is not.",
            f"Leave it out. If it is one, rename the file .tsv or .csv, or give {flag('format')}.",
        )
    if options.encoding != "utf-8" and set(everything.values()) == {"parquet"}:
        logger.warning(f"{flag('encoding')} has no effect on Parquet, which is always UTF-8.")
