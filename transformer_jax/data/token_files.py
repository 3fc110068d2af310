"""Files of token ids that were made elsewhere: `.npy`, or `.bin` as nanoGPT and llm.c write it."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from transformer_jax.config.fields import require
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.files import local_copy, to_path

_AT_ONCE = 1 << 22
_HEADERS = {20240520: "<u2", 20240801: "<u4"}  # llm.c begins a file with 256 numbers, and the first says which.


def is_token_file(name: str) -> bool:
    return name.lower().endswith((".bin", ".npy"))


class TokenFile(NamedTuple):
    name: str

    def _mapped(self, pieces: int) -> np.ndarray:
        path = local_copy(to_path(self.name))
        if self.name.lower().endswith(".npy"):
            return np.load(path, mmap_mode="r", allow_pickle=False)
        first = int(np.fromfile(path, "<i4", 1).sum()) if os.path.getsize(path) >= 1024 else 0
        if first in _HEADERS:
            return np.memmap(path, _HEADERS[first], "r", offset=1024)
        return np.memmap(path, "<u2" if pieces <= 1 << 16 else "<u4", "r")

    def blocks(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        """Its ids, some millions at a time. A `.bin` file has 16 bits for each, or 32 if the tokenizer needs more."""
        remedy = "Save the ids as one row of whole numbers, with NumPy's save, or with tofile as uint16."
        try:
            ids = self._mapped(tokenizer.size)
        except (ValueError, EOFError) as error:
            raise UserError(f"{self.name} is not a file of token ids: {error}.", remedy) from None
        is_row = isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.size and ids.dtype.kind in "iu"
        require(is_row, f"{self.name} does not hold one row of whole numbers.", remedy)
        for start in range(0, len(ids), _AT_ONCE):
            block = np.asarray(ids[start : start + _AT_ONCE])
            for place in np.flatnonzero((block < 0) | (block >= tokenizer.size))[:1]:
                raise UserError(
                    f"{self.name} has the id {block[place]} as token {start + place + 1:,}, and the tokenizer only "
                    f"{tokenizer.size:,} pieces.",
                    "Name the tokenizer that made the file with --data.tokenizer_from.",
                )
            require(
                len(block) < 64 or block[1::2].any(),
                f"Every second id of {self.name} is 0, so it has more bits for an id than were read.",
                "Save it as .npy, which says how many it has.",
            )
            yield block
