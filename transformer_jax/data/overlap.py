"""Finds the training examples that also occur in the dev or the test set, so that they are left out."""

import collections
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from transformer_jax.data.answers import Exchange
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.token_files import AT_ONCE, TokenFile, is_token_file, without_end
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

# A document's text in parts or its ids, or a question with its answer.
Item = Iterable[str] | np.ndarray | Exchange


def items(given: Iterable[Example], tokenizer: Tokenizer | None) -> Iterator[Item]:
    """The examples, with each token file as its documents. Only those need a tokenizer."""
    for example in given:
        if isinstance(example, TokenFile):
            assert tokenizer
            yield from example.documents(tokenizer)
        else:
            yield example


class Overlap(NamedTuple):
    """Of one part of the training set.

    Attributes:
      left_out: the numbers of the examples not to train on.
      counts: how many are `left_out`, and `left_out_for_test`. `in_dev` and `in_test` count those that stay in
        training although they are in that set.
    """

    left_out: frozenset[int]
    counts: dict[str, int]

    def rest(self, given: Iterable[Any]) -> Iterator[Any]:
        return (example for number, example in enumerate(given) if number not in self.left_out)


def _text_key(parts: Iterable[str]) -> bytes:
    """White space is left out, since a copy in another kind of file has other line ends."""
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(b"".join(part.encode().split()))
    return digest.digest()


def _ids_key(ids: np.ndarray) -> bytes:
    digest = hashlib.blake2b(digest_size=16, person=b"ids")
    for start in range(0, len(ids), AT_ONCE):
        digest.update(ids[start : start + AT_ONCE].astype("<u4").tobytes())
    return digest.digest()


def _key(item: Any, tokenizer: Any) -> bytes:
    if isinstance(item, np.ndarray):
        return _ids_key(without_end(item, tokenizer))
    if isinstance(item, Exchange):
        turns = ((one["role"], one["content"], json.dumps(one.get("tool_calls"), default=str)) for one in item.messages)
        return _text_key(f"{text}\0" for turn in turns for text in turn)
    return _text_key(item)


def _pair_keys(corpus: Corpus, split: str) -> Iterator[bytes | None]:
    """A pair goes by its source, since another translation of it gives most of the answer away as well."""
    return (source.encode() if source and target else None for source, target in corpus.pairs(split))


def _held_out_keys(corpus: Corpus, split: str, tokenizer: Any) -> Iterator[bytes | None]:
    """As text and as ids, if the training set has the other of the two."""
    trains_on_ids = {is_token_file(name) for name in corpus.splits["train"].text}
    for item in items(corpus.examples(split), tokenizer):
        if isinstance(item, np.ndarray) and False in trains_on_ids:
            yield _text_key([tokenizer.decode(item.tolist())])
        elif not isinstance(item, np.ndarray | Exchange) and True in trains_on_ids:
            item = ["".join(item)]
            yield from (_ids_key(np.array(ids)) for ids in tokenizer.encode_text([item[0], item[0].rstrip("\n")]))
        yield _key(item, tokenizer)


def _overlap(keys: Iterable[bytes | None], held_out: dict[str, set[Any]], keep: bool) -> Overlap:
    found, total = collections.defaultdict[str, set[int]](set), 0
    for number, key in enumerate(keys if held_out else ()):
        total += key is not None
        for split, known in held_out.items():
            if key in known:
                found[split].add(number)
    # Who gives one file to train on and as the dev set wants to train on it. Then as much is held out as can be.
    choices = [] if keep else [found["dev"] | found["test"], found["test"], found["dev"]]
    left_out = frozenset(next((numbers for numbers in choices if len(numbers) < total), ()))
    counts = {f"in_{split}": len(found[split] - left_out) for split in ("dev", "test")}
    return Overlap(left_out, counts | {"left_out": len(left_out), "left_out_for_test": len(left_out & found["test"])})


def find_overlap(corpus: Corpus, tokenizer: Tokenizer | None = None) -> dict[str, Overlap]:
    """By the name of each part of the training set. With `data.keep_overlap`, the test set is not read."""
    corpus = dataclasses.replace(corpus, dev_half=None)  # Both halves are held out.
    keep = corpus.reader.options.keep_overlap
    splits = [split for split in (["dev"] if keep else ["dev", "test"]) if split in corpus.splits]
    if corpus.splits["train"].source:
        held_out = {split: set(_pair_keys(corpus, split)) - {None} for split in splits}
        return {"train": _overlap(_pair_keys(corpus, "train"), held_out, keep)}
    held_out = {split: set(_held_out_keys(corpus, split, tokenizer)) for split in splits}

    def of_part(files: list[str]) -> Overlap:
        return _overlap(
            (_key(item, tokenizer) for item in items(corpus.examples("train", files), tokenizer)), held_out, keep
        )

    return {name: of_part(files) for name, files in corpus.files_by_part("train").items()}
