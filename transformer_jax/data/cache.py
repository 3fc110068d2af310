"""A corpus as token ids on disk: written once, then memory-mapped."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from etils import epath

from transformer_jax.config import Config
from transformer_jax.data import answers
from transformer_jax.data.corpus import Corpus, examples
from transformer_jax.data.readers.reader import groups
from transformer_jax.data.token_files import TokenFile
from transformer_jax.data.tokenizers.tokenizer import Ids, Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import local_copy, read_json, whole_file, write_json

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


class _Writer:
    def __init__(self, tokens: IO[bytes], offsets: IO[bytes], dtype: str) -> None:
        self._tokens, self._offsets, self._dtype, self._total = tokens, offsets, dtype, 0
        self.count = 0
        offsets.write(bytes(8))

    def write(self, rows: Sequence[Ids], closes: Sequence[bool] | None = None) -> None:
        """Appends the rows. Each one ends a sequence, unless `closes` says that it does not."""
        tokens, offsets = Ragged.from_lists(rows)
        self._append(tokens, offsets[1:] if closes is None else offsets[1:][list(closes)])

    def write_ids(self, blocks: Iterable[np.ndarray], end_id: int) -> None:
        """Appends one file's ids as they are. A sequence ends at each end token, and with the file."""
        for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
            closes = np.equal(block, end_id)  # type: ignore[arg-type]
            closes[-1] |= following is None
            self._append(np.asarray(block), np.flatnonzero(closes) + 1)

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


def _write_pairs(
    folder: epath.Path, split: str, corpus: Corpus, tokenizer: Tokenizer, config: Config, dtype: str
) -> dict[str, int]:
    counts = {"kept": 0, "empty": 0, "long": 0}
    unseen = {source for source, _ in corpus.pairs("dev")} if split == "train" and "dev" in corpus.splits else set()
    dev_sentences, end = len(unseen), [tokenizer.end_id]
    with _writer(folder, f"{split}_source", dtype) as sources, _writer(folder, f"{split}_target", dtype) as targets:
        for pairs in groups(corpus.pairs(split), 10_000):
            whole = [pair for pair in pairs if all(pair)]
            unseen.difference_update(source for source, _ in whole)
            left = tokenizer.encode([config.decode.prefix + source for source, _ in whole], source=True)
            right = tokenizer.encode([target for _, target in whole])
            encoded = [
                (source + end, target + end) for source, target in zip(left, right, strict=True) if source and target
            ]
            kept = [pair for pair in encoded if max(map(len, pair)) <= config.data.max_length]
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
    return counts | {"in_dev": dev_sentences - len(unseen)}


def _write_text(
    folder: epath.Path, name: str, given: Iterable[Any], tokenizer: Tokenizer, dtype: str
) -> dict[str, int]:
    with _writer(folder, f"{name}_target", dtype) as writer:
        for are_ids, run in itertools.groupby(given, lambda example: isinstance(example, TokenFile)):
            if are_ids:
                for file in run:
                    writer.write_ids(file.blocks(tokenizer), tokenizer.end_id)
                continue
            for group in groups((part for document in run for part in itertools.chain(document, [None])), 128):
                closes = [part is None for part in group]
                encoded = tokenizer.encode([part or "" for part in group])
                writer.write([ids + [tokenizer.end_id] * end for ids, end in zip(encoded, closes, strict=True)], closes)
    return {"kept": writer.count}


def _write_answers(
    folder: epath.Path, name: str, given: Iterable[Any], tokenizer: Tokenizer, config: Config
) -> dict[str, int]:
    """The inputs as a source, and the labels as a target."""
    learnt = 0
    with _writer(folder, f"{name}_source", _SIGNED) as inputs, _writer(folder, f"{name}_target", _SIGNED) as labels:
        for group in groups(given, 1024):
            encoded = [answers.encode(exchange, tokenizer, config) for exchange in group]
            inputs.write([ids for ids, _ in encoded])
            labels.write([ids for _, ids in encoded])
            learnt += sum(len(ids) - ids.count(answers.NOT_LEARNT) for _, ids in encoded)
    return {"kept": labels.count, "answer_tokens": learnt}


def _write_part(
    folder: epath.Path, name: str, files: list[str], corpus: Corpus, tokenizer: Tokenizer, config: Config, dtype: str
) -> dict[str, int]:
    if not (with_answers := corpus.files_with_answers(files)):
        return _write_text(folder, name, examples(corpus.reader, files), tokenizer, dtype)
    for plain in [file for file in files if file not in with_answers][:1]:
        cause = f"{with_answers[0]} has questions and answers, and {plain} plain text."
        raise UserError(cause, "List them as parts of a mixture, and give each a share with --data.weights.")
    return _write_answers(folder, name, examples(corpus.reader, files), tokenizer, config)


def is_whole(folder: epath.Path) -> bool:
    """Whether the cache was finished, and its files still have their sizes."""
    try:
        sizes = read_json(folder / "index.json")["sizes"]
        return all((folder / name).stat().length == size for name, size in sizes.items())
    except (UserError, FileNotFoundError, KeyError):
        return False


def write_cache(folder: epath.Path, corpus: Corpus, tokenizer: Tokenizer, config: Config) -> None:
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    counts: dict[str, dict[str, int]] = {}
    for split in [split for split in ("dev", "train") if split in corpus.splits]:
        if config.model.has_encoder:
            counts[split] = _write_pairs(folder, split, corpus, tokenizer, config, dtype)
            continue
        for label, files in corpus.parts.get(split, {"": corpus.splits[split].text}).items():
            name = f"{split}.{label}" if label else split
            counts[name] = _write_part(folder, name, files, corpus, tokenizer, config, dtype)
    sizes = {path.name: path.stat().length for path in folder.iterdir() if path.suffix in (".tokens", ".offsets")}
    write_json(folder / "index.json", {"dtype": dtype, "counts": counts, "sizes": sizes})  # Last: it marks the end.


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
