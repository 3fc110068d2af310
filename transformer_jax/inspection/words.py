"""Tokens as a reader sees them, and the words that they make up."""

from collections.abc import Iterable

from transformer_jax.data.tokenizers.tokenizer import Tokenizer


def readable(tokenizer: Tokenizer, ids: Iterable[int]) -> list[str]:
    """Each token's text. A byte that is only part of a character shows as ‹F0›."""

    def shown(character: str) -> str:
        return f"‹{ord(character) - 0xDC00:02X}›" if "\udc80" <= character <= "\udcff" else character

    return ["".join(map(shown, tokenizer.piece(int(token)).decode(errors="surrogateescape"))) for token in ids]


def characters(tokenizer: Tokenizer, ids: Iterable[int]) -> list[str]:
    """For each token that holds only a part of some characters, those characters. For the others, nothing."""
    pieces = [tokenizer.piece(int(token)) for token in ids]
    text = b"".join(pieces).decode(errors="surrogateescape")
    owners = [index for index, piece in enumerate(pieces) for _ in piece]
    parts, start = [""] * len(pieces), 0
    for character in text:
        size = len(character.encode(errors="surrogateescape"))
        if len(holders := set(owners[start : start + size])) > 1:
            parts = [part + character * (index in holders) for index, part in enumerate(parts)]
        start += size
    return parts


def word_ends(tokenizer: Tokenizer, ids: Iterable[int]) -> dict[str, int]:
    """Each word, in lower case, with the place of its last piece. In a decoder only that has seen it all."""
    spans: list[tuple[bytes, int]] = []
    for place, token in enumerate(ids):
        piece = b" " if token in (tokenizer.start_id, tokenizer.end_id) else tokenizer.piece(int(token))
        is_mark = piece.isascii() and not any(chr(byte).isalnum() for byte in piece)
        if spans and spans[-1][0] and not is_mark and not piece[:1].isspace():
            spans[-1] = spans[-1][0] + piece, place
        else:
            spans.append((b"" if is_mark else piece.strip(), place))
    return {word.decode(errors="replace").casefold(): place for word, place in reversed(spans) if word}
