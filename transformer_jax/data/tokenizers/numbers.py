"""What stands in for a tokenizer in a model of a probe, whose tokens are plain numbers."""

import json
from collections.abc import Sequence

from transformer_jax.config.fields import require
from transformer_jax.data.tokenizers.tokenizer import Ids, Tokenizer


class Numbers(Tokenizer):
    """The text `3 1 4` is those ids."""

    kind = "numbers"
    file_names = ("vocab.json",)

    @classmethod
    def below(cls, size: int) -> "Numbers":
        return cls({"vocab.json": json.dumps({"size": size}).encode()}, start_id=0, end_id=0)

    @property
    def size(self) -> int:
        return json.loads(self.files["vocab.json"])["size"]

    @property
    def unknown_id(self) -> None:
        return None

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset()

    def encode(self, texts: Sequence[str], source: bool = False) -> list[Ids]:
        size, words = self.size, [text.split() for text in texts]
        for word in (word for text in words for word in text):
            cause = f"This model was trained on a probe, and cannot read {word!r}."
            require(word.isdecimal() and int(word) < size, cause, f"Give numbers below {size}, with spaces between.")
        return [[int(word) for word in text] for text in words]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return "".join(f" {token}" for token in ids)

    def piece(self, token: int) -> bytes:
        return f" {token}".encode()
