"""The tokenizer classes of Transformers, for the tokenizers library.

A class with a name of its own takes only the pieces from a folder's files, and brings its own rules for cutting text.
`PreTrainedTokenizerFast` takes `tokenizer.json` as it is.
"""

import base64
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from etils import epath
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from transformer_jax.errors import UserError
from transformer_jax.files import local_copy
from transformer_jax.huggingface.family import Settings
from transformer_jax.huggingface.tokenizer_files import converted, sentencepiece_model

AS_IT_IS = "PreTrainedTokenizer"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Pieces(NamedTuple):
    """What a class takes from the files. `marks` are SentencePiece's control and user-defined symbols."""

    vocab: Any
    merges: list[tuple[str, str]]
    charsmap: bytes = b""
    marks: tuple[Settings, ...] = ()


def _from_json(content: Settings) -> Pieces:
    model, normalizer = content["model"], content.get("normalizer") or {}
    steps = [step for step in normalizer.get("normalizers", [normalizer]) if step.get("type") == "Precompiled"]
    merges: list[Any] = [tuple(x.split(" ") if isinstance(x, str) else x) for x in model.get("merges", [])]
    return Pieces(model["vocab"], merges, base64.b64decode(steps[0]["precompiled_charsmap"]) if steps else b"")


def _from_merges(folder: epath.Path, settings: Settings) -> Pieces:
    return Pieces(*models.BPE.read_file(local_copy(folder / "vocab.json"), local_copy(folder / "merges.txt")))


def _from_bpe(folder: epath.Path, settings: Settings) -> Pieces:
    pieces = sentencepiece_model((folder / "tokenizer.model").read_bytes()).pieces
    ids = {p.piece: token for token, p in enumerate(pieces)}
    splits = ((piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece)))
    marks = [p for p in pieces if p.type in (p.CONTROL, p.USER_DEFINED)]
    return Pieces(
        ids,
        [(left, right) for left, right in splits if left in ids and right in ids],
        marks=tuple({"content": p.piece, "special": p.type == p.CONTROL, "normalized": False} for p in marks),
    )


def _from_unigram(folder: epath.Path, settings: Settings) -> Pieces:
    model = sentencepiece_model((folder / "spiece.model").read_bytes())
    sentinels = [(name, 0.0) for name in reversed(_sentinels(settings))]
    marks = tuple({"content": p.piece, "special": True} for p in model.pieces if p.type == p.CONTROL)
    vocab = [(p.piece, p.score) for p in model.pieces] + sentinels
    return Pieces(vocab, [], model.normalizer_spec.precompiled_charsmap, marks)


def _sentinels(settings: Settings) -> list[str]:
    return [f"<extra_id_{n}>" for n in range(settings.get("extra_ids", 100))]


def _gpt2(pieces: Pieces, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(pieces.vocab, pieces.merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _gpt_neox(pieces: Pieces, settings: Settings) -> Tokenizer:
    tokenizer = _gpt2(pieces, settings)
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _qwen2(pieces: Pieces, settings: Settings) -> Tokenizer:
    tokenizer = _gpt_neox(pieces, settings)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated"), as_bytes])
    return tokenizer


def cuts_like_qwen2(tokenizer_json: bytes) -> bool:
    return json.dumps(_QWEN2_WORDS).encode() in tokenizer_json


def _gemma(pieces: Pieces, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(pieces.vocab, pieces.merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _llama(pieces: Pieces, settings: Settings) -> Tokenizer:
    spaced = settings.get("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if settings.get("legacy") else "first"
    tokenizer = Tokenizer(models.BPE(pieces.vocab, pieces.merges, fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * spaced)
    return tokenizer


def _t5(pieces: Pieces, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer(models.Unigram([(piece, score) for piece, score in pieces.vocab], unk_id=2))
    if pieces.charsmap:
        tokenizer.normalizer = normalizers.Precompiled(pieces.charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _from_sentencepiece(folder: epath.Path, settings: Settings) -> Tokenizer:
    """SentencePiece's own rules, where a folder names no class."""
    model = sentencepiece_model((folder / "tokenizer.model").read_bytes())
    if any(p.type == p.USER_DEFINED for p in model.pieces):
        raise UserError(
            f"{folder / 'tokenizer.model'} has user-defined symbols, and no tokenizer_class says how they are cut.",
            "Save the tokenizer with Transformers, which writes a tokenizer.json.",
        )
    tokenizer = converted(model)
    if model.normalizer_spec.add_dummy_prefix and settings.get("legacy", True):
        tokenizer.normalizer = normalizers.Sequence([tokenizer.normalizer, normalizers.Replace(Regex(r"\A "), "  ")])
    elif model.normalizer_spec.add_dummy_prefix:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    for role in ("bos", "eos", "unk"):
        if getattr(model.trainer_spec, f"{role}_id") >= 0:
            settings.setdefault(f"{role}_token", getattr(model.trainer_spec, f"{role}_piece"))
    if model.normalizer_spec.add_dummy_prefix:
        for token in settings["added_tokens_decoder"].values():
            token["normalized"] = False
    settings["additional_special_tokens"] = []
    return tokenizer


class Class(NamedTuple):
    """Its rules, how it reads its older files where there is no `tokenizer.json`, and its default special tokens."""

    rules: Callable[[Pieces, Settings], Tokenizer]
    read: Callable[[epath.Path, Settings], Pieces]
    files: tuple[str, ...]
    tokens: dict[str, str]


CLASSES = {
    "GPT2Tokenizer": Class(
        _gpt2,
        _from_merges,
        ("vocab.json", "merges.txt"),
        dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    ),
    "GPTNeoXTokenizer": Class(
        _gpt_neox,
        _from_merges,
        ("vocab.json", "merges.txt"),
        dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>") | {"pad_token": "<|padding|>"},
    ),
    "Qwen2Tokenizer": Class(
        _qwen2,
        _from_merges,
        ("vocab.json", "merges.txt"),
        dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    ),
    "GemmaTokenizer": Class(
        _gemma,
        _from_bpe,
        ("tokenizer.json",),
        {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    ),
    "LlamaTokenizer": Class(
        _llama, _from_bpe, ("tokenizer.model",), {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    ),
    "T5Tokenizer": Class(
        _t5, _from_unigram, ("spiece.model",), {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    ),
}


def require_files(folder: epath.Path, kind: str, files: tuple[str, ...]) -> None:
    if missing := [name for name in files if not (folder / name).exists()]:
        raise UserError(
            f"{folder} has no tokenizer: its {kind} lacks {' and '.join(missing)}.",
            "Copy the model's tokenizer.json or SentencePiece files into it.",
        )


def build(folder: epath.Path, kind: str, content: Settings, settings: Settings) -> Tokenizer:
    """The tokenizer of a class, without its added tokens. Those that the class brings go into `settings`.

    `content` is that of `tokenizer.json`, or empty.
    """
    if kind == AS_IT_IS:
        if content:
            return Tokenizer.from_str(json.dumps(content))
        require_files(folder, kind, ("tokenizer.model" if (folder / "tokenizer.model").exists() else "tokenizer.json",))
        return _from_sentencepiece(folder, settings)
    own = CLASSES[kind]
    require_files(folder, kind, () if content else own.files)
    pieces = _from_json(content) if content else own.read(folder, settings)
    tokenizer = own.rules(pieces, settings)
    tokenizer.post_processor = Tokenizer.from_str(json.dumps(content)).post_processor if content else None
    settings.update(own.tokens | settings)
    sentinels = _sentinels(settings) if kind == "T5Tokenizer" else []
    settings["additional_special_tokens"] = [
        *(pieces.marks or settings.get("additional_special_tokens") or []),
        *sentinels,
    ]
    return tokenizer
