"""JSON and Parquet: tables whose rows name their own columns."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from transformer_jax.data.readers.tables import HALF_A_PAIR, Row, Table, plain
from transformer_jax.data.readers.text import Excerpt, gathered, split_lines
from transformer_jax.errors import UserError
from transformer_jax.files import parse_json, to_path

_ABSENT = object()


class Records(NamedTuple):
    """Each with its number. `unit` is what those count."""

    numbered: Iterator[tuple[int, dict[str, Any]]]
    unit: str

    def as_table(self) -> Table:
        """The first record says which columns there are."""
        head = list(itertools.islice(self.numbered, 1))
        names, records = list(head[0][1]) if head else [], itertools.chain(head, self.numbered)
        rows: Iterator[Row] = ((number, [record.get(key, _ABSENT) for key in names]) for number, record in records)
        return Table(names, rows, unit=self.unit)


def _records(name: str, records: Iterable[tuple[int, Any]], unit: str) -> Records:
    def fields(number: int, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise UserError(
                f"{name}, {unit} {number}, is not an object.", 'Write it as {"source": ..., "target": ...}.'
            )
        if isinstance(record.get("translation"), dict):
            record = record["translation"]
        return {plain(field): value for field, value in record.items()}

    return Records(((number, fields(number, record)) for number, record in records), unit)


def _loaded(name: str, text: str, line: int) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        line += getattr(error, "lineno", 1) - 1
        raise UserError(
            f"{name}, line {line}, is not valid JSON: {getattr(error, 'msg', error)}.",
            "Put one whole object on each line, or all of them in one array. If the file is cut off, copy it again.",
        ) from None


def _spread_out(text: str) -> Iterator[tuple[int, str]]:
    """Each pretty-printed object with its first line. The next begins where a brace at the margin has closed one."""
    line = 1
    for one in re.split(r"(?<=\n\})(?=\s*\n\{)", text):
        yield line + one[: len(one) - len(one.lstrip())].count("\n"), one.lstrip()
        line += one.count("\n")


def json_records(name: str, start: str, blocks: Iterable[str], limit: float) -> Records:
    """`start` is how the text in `blocks` begins. All but JSON Lines is read whole, up to `limit` characters."""

    def whole() -> str:
        remedy = "Save it as JSON Lines, with one object on each line. For an array, `jq -c '.[]'` does that."
        return "".join(gathered(blocks, limit, f"{name} is a JSON array or document", remedy))

    first_line, line_end, _ = start.lstrip().partition("\n")
    if first_line.startswith("["):
        return _records(name, enumerate(_loaded(name, whole(), 1), 1), "record")
    is_pretty = line_end and first_line.startswith("{") and not first_line.rstrip().endswith("}")
    texts = _spread_out(whole()) if is_pretty else enumerate(split_lines(name, blocks), 1)
    return _records(name, ((number, _loaded(name, text, number)) for number, text in texts if text.strip()), "line")


def whole_characters(name: str, records: Records) -> Records:
    """The same records. One is refused if some text in it was cut in the middle of a character."""

    def checked() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in records.numbered:
            if half := HALF_A_PAIR.search(json.dumps(record, ensure_ascii=False)):
                raise UserError(
                    f"{name}, {records.unit} {number}, has half a surrogate pair, {half[0]!a}, as a cut emoji does.",
                    "Mend or remove that record.",
                )
            yield number, record

    return Records(checked(), records.unit)


@contextlib.contextmanager
def opened_parquet(name: str) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{name} is Parquet, and pyarrow is not installed.", "Install the `parquet` extra.") from None
    with io.BytesIO(name.content) if isinstance(name, Excerpt) else to_path(name).open("rb") as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{name} is not a whole Parquet file: {error}", "Download or copy it again.") from None


def parquet_records(name: str) -> Records:
    def records() -> Iterator[Any]:
        with opened_parquet(name) as file:
            for batch in file.iter_batches(batch_size=1024):
                yield from batch.to_pylist()

    return _records(name, enumerate(records(), 1), "row")
