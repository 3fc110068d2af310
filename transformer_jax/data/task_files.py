"""Benchmark tasks as JSON Lines: multiple choice, last-word prediction and minimal pairs."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformer_jax.config import DataConfig
from transformer_jax.config.fields import require
from transformer_jax.data.readers.formats import open_records
from transformer_jax.data.readers.reader import expand, expand_parts, labels_of

_KEYS = {"choice": ("query", "choices", "gold"), "pair": ("sentence_good", "sentence_bad"), "last word": ("text",)}
_REMEDY = "Give every record query, choices and gold; or sentence_good and sentence_bad; or text."


class Question(NamedTuple):
    """Each of `endings` is scored after `context`. `lengths` are those of the choices in characters."""

    file: str
    line: int
    kind: str
    context: str
    endings: list[str]
    gold: int = 0
    lengths: tuple[int, ...] = ()

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line},"


def _question(file: str, line: int, kind: str, record: Mapping[str, Any]) -> Question:
    place = f"{file}, line {line},"
    for key in _KEYS[kind]:
        require(key in record, f"{place} has no {key}.", _REMEDY)
        is_text = key in ("choices", "gold") or isinstance(record[key], str)
        require(is_text, f"{place} has a {key} that is not text.", "Put it in quotes.")
    if kind == "last word":
        context, _, word = record["text"].rstrip().rpartition(" ")
        require(context.strip(), f"{place} has no text before its last word.", "Give it at least two words.")
        return Question(file, line, kind, context, [f" {word}"])
    # As in lm-evaluation-harness, a pair is two choices after an empty query, each with its space.
    pair: Any = "", [record.get(key) for key in _KEYS["pair"]], 0
    query, choices, gold = (record[key] for key in _KEYS[kind]) if kind == "choice" else pair
    require(
        isinstance(choices, list) and len(choices) > 1 and all(isinstance(x, str) and x.strip() for x in choices),
        f"{place} does not have two or more choices that are text.",
        "Give a list of texts, none of them empty.",
    )
    cause = f"{place} has the gold {gold!r}, and {len(choices)} choices."
    is_index = not isinstance(gold, bool) and gold in range(len(choices))  # As 1.0 is, which pandas may write.
    require(is_index, cause, f"Give a whole number from 0 to {len(choices) - 1}, without quotes.")
    endings = [" " * (not query[-1:].isspace()) + choice for choice in choices]
    return Question(file, line, kind, query, endings, int(gold), tuple(map(len, choices)) if kind == "choice" else ())


def read_task_file(name: str, options: DataConfig | None = None) -> list[Question]:
    """The first record's keys say which kind all are. Other keys are notes, such as BLiMP's."""
    records = open_records(name, options or DataConfig()).numbered
    head = list(itertools.islice(records, 1))
    require(head, f"{name} has no examples.", "Put one JSON object on each line.")
    kind = next((kind for kind, keys in _KEYS.items() if head[0][1].keys() & set(keys)), "choice")
    return [_question(name, line, kind, record) for line, record in itertools.chain(head, records)]


def read_task(spec: str, options: DataConfig | None = None) -> dict[str, list[Question]]:
    """By file, of a path, a folder, a glob or a list."""
    return {name: read_task_file(name, options) for name in expand(spec, folders=True)}


def named_tasks(specs: list[str]) -> dict[str, str]:
    """Each path or glob by the name of its metric, such as `task/piqa`."""
    parts = list(dict.fromkeys(part for spec in specs if spec for part, _ in expand_parts(spec, folders=True)))
    return {f"task/{label}": part for label, part in zip(labels_of(parts), parts, strict=True)}
