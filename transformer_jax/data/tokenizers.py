"""Text to ids and back: SentencePiece, and the two other kinds that pretrained models bring."""

import abc
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any, ClassVar

import sentencepiece
import tokenizers

Ids = list[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer(abc.ABC):
    """A tokenizer is the content of its files, and three facts about its ids.

    Attributes:
      files: by name, as they are stored beside the weights.
      start_id: what a decoder starts from, unless `model.start_token` says otherwise.
      end_id: what ends a sequence.
      banned_ids: what decoding never emits, such as padding.
    """

    kind: ClassVar[str]
    file_names: ClassVar[tuple[str, ...]]

    files: dict[str, bytes] = dataclasses.field(repr=False)
    start_id: int
    end_id: int
    banned_ids: tuple[int, ...] = ()

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """One more than the largest id."""

    @abc.abstractmethod
    def encode(self, texts: Sequence[str], source: bool = False) -> list[Ids]:
        """Ids with no start or end token. `source` says that the text is for the encoder."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of these ids."""

    @abc.abstractmethod
    def piece(self, token: int) -> bytes:
        """What one id stands for. It may be only a part of a character."""

    def spec(self) -> dict[str, Any]:
        return {"kind": self.kind, "start_id": self.start_id, "end_id": self.end_id, "banned_ids": [*self.banned_ids]}

    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self.files[name] for name in self.file_names)).hexdigest()


def _piece_bytes(piece: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


class SentencePiece(Tokenizer):
    """The kind that is trained here."""

    kind = "sentencepiece"
    file_names = ("tokenizer.model",)

    @functools.cached_property
    def processor(self) -> Any:
        return sentencepiece.SentencePieceProcessor(model_proto=self.files["tokenizer.model"])

    @property
    def size(self) -> int:
        return self.processor.get_piece_size()

    @property
    def is_lossless(self) -> bool:
        return self.processor.is_byte(self.processor.piece_to_id("<0x00>"))

    def encode(self, texts: Sequence[str], source: bool = False) -> list[Ids]:
        encoded = self.processor.encode(list(texts)) if texts else []
        if self.is_lossless:
            # SentencePiece writes a space as ▁, so a real ▁ comes back whole only if it is spelt in bytes.
            spelt = [self.processor.piece_to_id(f"<0x{byte:02X}>") for byte in "▁".encode()]
            for index, text in enumerate(texts):
                if "▁" in text:
                    parts = self.processor.encode(text.split("▁"))
                    encoded[index] = [token for part in parts for token in spelt + part][len(spelt) :]
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        return self.processor.decode([int(token) for token in ids if token < self.size])

    def piece(self, token: int) -> bytes:
        return _piece_bytes(self.processor.id_to_piece(int(token))) if token < self.size else b"<unused>"


class Marian(Tokenizer):
    """One SentencePiece model for each side, and one table of ids for both."""

    kind = "marian"
    file_names = ("source.spm", "target.spm", "vocab.json")

    @functools.cached_property
    def _processors(self) -> dict[str, Any]:
        return {
            name: sentencepiece.SentencePieceProcessor(model_proto=self.files[name]) for name in self.file_names[:2]
        }

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return json.loads(self.files["vocab.json"])

    @functools.cached_property
    def _pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self._ids.items()}

    @property
    def size(self) -> int:
        return max(self._pieces) + 1

    def encode(self, texts: Sequence[str], source: bool = False) -> list[Ids]:
        processor, unknown = self._processors["source.spm" if source else "target.spm"], self._ids["<unk>"]

        def pieces(text: str) -> list[str]:
            tag = re.match(r">>.+?<<", text)  # Names the target language, and is one piece.
            return [tag[0], *pieces(text[tag.end() :])] if tag else processor.encode(text, out_type=str)

        return [[self._ids.get(piece, unknown) for piece in pieces(text)] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        pieces = (self._pieces.get(token, "") for token in ids)
        return "".join(piece for piece in pieces if piece not in ("<unk>", "<pad>", "</s>")).replace("▁", " ").strip()

    def piece(self, token: int) -> bytes:
        return _piece_bytes(self._pieces.get(token, "<unused>"))


class HuggingFace(Tokenizer):
    """A `tokenizer.json`."""

    kind = "tokenizers"
    file_names = ("tokenizer.json",)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        tokenizer = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].decode())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _byte_alphabet(self) -> dict[str, int]:
        """GPT-2's stand-ins for bytes: a printable byte is itself, and the others are numbered from U+0100."""
        if b'"ByteLevel"' not in self.files["tokenizer.json"]:
            return {}
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = [byte for byte in range(256) if byte not in printable]
        return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}

    @property
    def size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def encode(self, texts: Sequence[str], source: bool = False) -> list[Ids]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=True)

    def piece(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(int(token)) or "<unused>"
        if all(character in self._byte_alphabet for character in piece):
            return bytes(self._byte_alphabet[character] for character in piece)
        return _piece_bytes(piece)


KINDS: dict[str, type[Tokenizer]] = {"sentencepiece": SentencePiece, "marian": Marian, "tokenizers": HuggingFace}
