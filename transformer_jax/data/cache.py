"""A corpus as token ids on disk: written once, then memory-mapped."""

import contextlib
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath

from transformer_jax.config import Config
from transformer_jax.data import earlier_formats
from transformer_jax.data.answers import NOT_LEARNT
from transformer_jax.data.corpus import Corpus, encode_parts, with_tails
from transformer_jax.data.overlap import Overlap, find_overlap, items
from transformer_jax.data.readers.reader import groups
from transformer_jax.data.token_files import AT_ONCE
from transformer_jax.data.tokenizers.tokenizer import Ids, Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import local_copy, read_json, sha256, whole_file, write_json

_VERSION = 1  # Part of the key, so a new layout makes a new cache.
_SIGNED = "<i4"  # For answers, whose labels may be negative.


class Ragged(NamedTuple):
    """Sequences end to end, each with its end token. Sequence i is `tokens[offsets[i] : offsets[i + 1]]`."""

    tokens: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lists(cls, rows: Sequence[Ids]) -> "Ragged":
        return cls(np.fromiter(itertools.chain.from_iterable(rows), np.int32), np.cumsum([0, *map(len, rows)]))

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.offsets) - 1

    def lengths(self, which: np.ndarray) -> np.ndarray:
        return self.offsets[which + 1] - self.offsets[which]

    def at(self, number: int) -> Ids:
        return self.tokens[self.offsets[number] : self.offsets[number + 1]].tolist()


class _Writer:
    def __init__(self, tokens: IO[bytes], offsets: IO[bytes], dtype: str) -> None:
        self._tokens, self._offsets, self._dtype, self._total = tokens, offsets, dtype, 0
        self.count = 0
        offsets.write(bytes(8))

    def write(self, rows: Sequence[Ids], closes: Sequence[bool] | None = None) -> None:
        """Appends the rows. Each one ends a sequence, unless `closes` says that it does not."""
        tokens, offsets = Ragged.from_lists(rows)
        self._append(tokens, offsets[1:] if closes is None else offsets[1:][list(closes)])

    def write_document(self, ids: np.ndarray) -> None:
        """It may be larger than memory."""
        for start in range(0, len(ids), AT_ONCE):
            block = ids[start : start + AT_ONCE]
            self._append(block, np.array([len(block)] if start + AT_ONCE >= len(ids) else [], int))

    def _append(self, tokens: np.ndarray, ends: np.ndarray) -> None:
        self._tokens.write(tokens.astype(self._dtype).tobytes())
        self._offsets.write((self._total + ends).astype("<i8").tobytes())
        self._total, self.count = self._total + len(tokens), self.count + len(ends)


@contextlib.contextmanager
def _writer(folder: epath.Path, name: str, dtype: str) -> Iterator[_Writer]:
    with whole_file(folder / f"{name}.tokens") as tokens, whole_file(folder / f"{name}.offsets") as offsets:
        yield _Writer(tokens, offsets, dtype)


def cache_key(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([_VERSION, *parts], sort_keys=True).encode()).hexdigest()[:20]


def encode_pairs(pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer, config: Config) -> list[tuple[Ids, Ids]]:
    """Each side without its end token."""
    sources = tokenizer.encode([config.decode.prefix + source for source, _ in pairs], source=True)
    return list(zip(sources, tokenizer.encode([target for _, target in pairs]), strict=True))


def _write_pairs(
    folder: epath.Path, split: str, given: Iterable[tuple[str, str]], tokenizer: Tokenizer, config: Config
) -> dict[str, int]:
    counts, end, dtype = {"kept": 0, "empty": 0, "long": 0}, [tokenizer.end_id], _dtype(tokenizer)
    limit = config.data.max_length if split == "train" or earlier_formats.apply_to(config.data) else math.inf
    with _writer(folder, f"{split}_source", dtype) as sources, _writer(folder, f"{split}_target", dtype) as targets:
        for pairs in groups(given, 10_000):
            encoded = encode_pairs([pair for pair in pairs if all(pair)], tokenizer, config)
            encoded = [(source + end, target + end) for source, target in encoded if source and target]
            kept = [pair for pair in encoded if max(map(len, pair)) <= limit]
            sources.write([source for source, _ in kept])
            targets.write([target for _, target in kept])
            counts["kept"] += len(kept)
            counts["empty"] += len(pairs) - len(encoded)
            counts["long"] += len(encoded) - len(kept)
    if not counts["kept"]:
        raise UserError(
            f"No {split} pair is left: {counts['empty']} have an empty side, and {counts['long']} a side longer than "
            f"data.max_length={config.data.max_length} tokens.",
            "Raise data.max_length, or put one sentence on each line.",
        )
    return counts


def _write_text(
    folder: epath.Path, name: str, documents: Iterable[Any], tokenizer: Tokenizer, config: Config
) -> dict[str, int]:
    with _writer(folder, f"{name}_target", _dtype(tokenizer)) as writer:
        for are_ids, run in itertools.groupby(documents, lambda document: isinstance(document, np.ndarray)):
            if are_ids:
                for ids in run:
                    writer.write_document(ids)
                continue
            for group in groups((part for text in run for part in itertools.chain(with_tails(text), [None])), 128):
                closes = [part is None for part in group]
                encoded = encode_parts([part or ("", "") for part in group], tokenizer, config.data)
                ended = [[tokenizer.end_id] if end else ids for ids, end in zip(encoded, closes, strict=True)]
                writer.write(ended, closes)
    if not writer.count:
        raise UserError(f"The {name} set has no document.", "Name files that have some text.")
    return {"kept": writer.count}


def _write_answers(
    folder: epath.Path, name: str, given: Iterable[Any], tokenizer: Tokenizer, config: Config
) -> dict[str, int]:
    """The inputs as a source, and the labels as a target."""
    limit = config.data.max_length if name.startswith("train") else math.inf
    records = learnt = 0
    with _writer(folder, f"{name}_source", _SIGNED) as inputs, _writer(folder, f"{name}_target", _SIGNED) as labels:
        for group in groups(given, 1024):
            encoded = [one for exchange in group for one in exchange.encode(tokenizer, config, limit)]
            inputs.write([one.inputs for one in encoded])
            labels.write([one.labels for one in encoded])
            records += len(group)
            learnt += sum(len(one.labels) - one.labels.count(NOT_LEARNT) for one in encoded)
    return {"kept": records, "answer_tokens": learnt}


def _has_only_answers(corpus: Corpus, files: list[str]) -> bool:
    with_answers = corpus.files_with_answers(files)
    if with_answers and (plain := [file for file in files if file not in with_answers]):
        cause = f"{with_answers[0]} has questions and answers, and {plain[0]} plain text."
        raise UserError(cause, "List them as parts of a mixture, and give each a share with --data.weights.")
    return bool(with_answers)


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 1 << 16 else "<u4"


def write_cache(folder: epath.Path, corpus: Corpus, tokenizer: Tokenizer, config: Config) -> None:
    counts, overlaps = dict[str, dict[str, int]](), find_overlap(corpus, tokenizer)
    for split in [split for split in ("dev", "train") if split in corpus.splits]:
        for name, files in corpus.files_by_part(split).items():
            overlap = overlaps.get(name, Overlap(frozenset(), {}))
            if config.model.has_encoder:
                found = _write_pairs(folder, name, overlap.rest(corpus.pairs(split)), tokenizer, config)
            else:
                write = _write_answers if _has_only_answers(corpus, files) else _write_text
                given = overlap.rest(items(corpus.examples(split, files), tokenizer))
                found = write(folder, name, given, tokenizer, config)
            counts[name] = found | overlap.counts
    paths = [path for path in folder.iterdir() if path.suffix in (".tokens", ".offsets")]
    index = {"dtype": _dtype(tokenizer), "counts": counts, "sizes": {path.name: path.stat().length for path in paths}}
    write_json(folder / "index.json", index | {"sha256": _checksum(folder, index)})  # Last: it marks the end.


def _checksum(folder: epath.Path, index: dict[str, Any]) -> str:
    return cache_key(index, {name: sha256(folder / name) for name in index["sizes"]})


def is_whole(folder: epath.Path) -> bool:
    """Whether the cache was finished, and is still as it was written."""
    try:
        index = read_json(folder / "index.json")
        if "sha256" not in index:  # Formats 1 and 2 stored only the sizes.
            return all((folder / name).stat().length == size for name, size in index["sizes"].items())
        return index.pop("sha256") == _checksum(folder, index)
    except (UserError, FileNotFoundError, KeyError, TypeError, AttributeError):
        return False


class TokenizedSplit(NamedTuple):
    source: Ragged | None
    target: Ragged
    counts: dict[str, int]

    @property
    def has_answers(self) -> bool:
        return "answer_tokens" in self.counts


def parts_of(splits: dict[str, TokenizedSplit], split: str) -> dict[str, TokenizedSplit]:
    """By label. A split that is no mixture is one part, with an empty label."""
    return {name.partition(".")[2]: part for name, part in splits.items() if name.partition(".")[0] == split}


def open_cache(folder: epath.Path) -> dict[str, TokenizedSplit]:
    """By split, or in a mixture by names such as `train.news`."""
    index = read_json(folder / "index.json")

    def mapped(name: str, dtype: str) -> np.ndarray:
        return np.asarray(np.memmap(local_copy(folder / name), dtype, mode="r"))

    def ragged(name: str) -> Ragged:
        dtype = _SIGNED if "answer_tokens" in index["counts"][name.rpartition("_")[0]] else index["dtype"]
        return Ragged(mapped(f"{name}.tokens", dtype), mapped(f"{name}.offsets", "<i8"))

    return {
        split: TokenizedSplit(
            ragged(f"{split}_source") if f"{split}_source.tokens" in index["sizes"] else None,
            ragged(f"{split}_target"),
            counts,
        )
        for split, counts in index["counts"].items()
    }
