"""A shard on disk. It is one file, so it appears whole or not at all.

A line with the SHA-256 of the head comes first. The head is a line of JSON and then a few numbers for each sequence,
which is all that planning needs. The tokens follow, and their own hash is in the JSON.
"""

import hashlib
import io
import json
import math
from typing import Any, NamedTuple

import numpy as np

from transformer_jax.files import is_remote, local_copy, read_range, to_path

_LONGEST_LINES = 1 << 12


class Damaged(Exception):
    """The file is not as it was written."""


class Head(NamedTuple):
    """All of a shard but its tokens.

    Attributes:
      facts: the `stamp` of its source, the `sha256` of its tokens, and what was counted in making it.
      numbers: by sequence: its `key`, and its length as `target` and perhaps as `source`. Answers also have how many
        tokens are `learnt`, and whether the sequence is the `first` of its record.
      start: where the tokens begin in the file.
    """

    facts: dict[str, Any]
    numbers: dict[str, np.ndarray]
    start: int


def digest_of(tokens: np.ndarray) -> str:
    return hashlib.sha256(tokens.data).hexdigest()


def packed(facts: dict[str, Any], index: dict[str, np.ndarray], tokens: np.ndarray, with_tokens: bool) -> bytes:
    """`tokens` are the targets end to end, and then the sources. Those of a token file stay where they are."""
    facts = facts | {"sha256": digest_of(tokens), "dtype": tokens.dtype.str, "bytes": with_tokens * tokens.nbytes}
    facts |= {"sequences": len(index["key"]), "index": {name: array.dtype.str for name, array in index.items()}}
    head = b"".join([json.dumps(facts).encode(), b"\n", *(array.tobytes() for array in index.values())])
    head += bytes(-(len(head) + 65) % 8)
    return hashlib.sha256(head).hexdigest().encode() + b"\n" + head + (tokens.tobytes() if with_tokens else b"")


def read_head(name: str) -> Head:
    size = to_path(name).stat().length
    lines = io.BytesIO(read_range(name, 0, min(size, _LONGEST_LINES)))
    checksum, line = lines.readline(), lines.readline()
    try:
        facts = json.loads(line)
        sizes = {key: facts["sequences"] * np.dtype(dtype).itemsize for key, dtype in facts["index"].items()}
        start = 8 * math.ceil((lines.tell() + sum(sizes.values())) / 8)
        if start + facts["bytes"] != size:
            raise Damaged(name)
    except (ValueError, KeyError, TypeError, AttributeError, SyntaxError):
        raise Damaged(name) from None
    numbers = read_range(name, lines.tell(), start - lines.tell())
    if hashlib.sha256(line + numbers).hexdigest().encode() + b"\n" != checksum:
        raise Damaged(name)
    index, offset = {}, 0
    for key, size in sizes.items():
        index[key], offset = np.frombuffer(numbers[offset : offset + size], facts["index"][key]), offset + size
    return Head(facts, index, start)


def read_shard(name: str, fetch: bool = True) -> tuple[Head, np.ndarray]:
    """With its tokens, checked. They are mapped where they lie, or if the shard is in a bucket, in a local copy."""
    if not (fetch and is_remote(name)):
        return _checked(name)
    try:
        return _checked(copy := local_copy(to_path(name)))
    except Damaged:  # Perhaps only the copy is.
        to_path(copy).unlink()
        return _checked(local_copy(to_path(name)))


def _checked(place: str) -> tuple[Head, np.ndarray]:
    head = read_head(place)
    if not head.facts["bytes"]:
        return head, np.zeros(0, head.facts["dtype"])
    if is_remote(place):
        tokens = np.frombuffer(to_path(place).read_bytes(), head.facts["dtype"], offset=head.start)
    else:
        tokens = np.asarray(np.memmap(to_path(place), head.facts["dtype"], "r", head.start))
    if digest_of(tokens) != head.facts["sha256"]:
        raise Damaged(place)
    return head, tokens
