"""A tokenizer in the files that Transformers reads."""

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, processors

from transformer_jax.data.tokenizers.tokenizer import Marian, SentencePiece, Tokenizer
from transformer_jax.errors import UserError

# Without this, Transformers passes over clean_up_tokenization_spaces for a BPE tokenizer.
TIDY_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def sentencepiece_model(content: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    proto: Any = sentencepiece_model_pb2
    return proto.ModelProto.FromString(content)


def converted(model: Any) -> Any:
    """The pieces and the rules of a SentencePiece model, for the tokenizers library."""
    trainer, rules, ids = model.trainer_spec, model.normalizer_spec, {p.piece: i for i, p in enumerate(model.pieces)}
    if trainer.model_type == trainer.UNIGRAM:
        core: Any = models.Unigram([(p.piece, p.score) for p in model.pieces], trainer.unk_id, trainer.byte_fallback)
    else:
        # SentencePiece joins whichever neighbours make the best piece, so every way to split a piece is a merge.
        ranked = sorted((p for p in model.pieces if p.type == p.NORMAL), key=lambda p: -p.score)
        splits = ((p.piece[:cut], p.piece[cut:]) for p in ranked for cut in range(1, len(p.piece)))
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
        core = models.BPE(ids, merges, unk_token=trainer.unk_piece, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    spaces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.add_dummy_prefix:  # Metaspace would not add it to a text that begins with a space.
        steps.append(normalizers.Prepend("▁"))
        spaces.append(decoders.Strip(" ", 1, 0))
    fast = tokenizers.Tokenizer(core)
    fast.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    fast.decoder = decoders.Sequence(spaces)
    fast.add_special_tokens([p.piece for p in model.pieces if p.type in (p.CONTROL, p.UNKNOWN)])
    return fast


def _marian_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    if isinstance(tokenizer, Marian):
        return tokenizer.files
    if not isinstance(tokenizer, SentencePiece):
        raise UserError("Marian needs a SentencePiece tokenizer, and this model has none.", "Use --format=native.")
    ids = {tokenizer.processor.id_to_piece(token): token for token in range(tokenizer.size)}
    model = tokenizer.files["tokenizer.model"]
    return {"source.spm": model, "target.spm": model, "vocab.json": json.dumps(ids).encode()}


def wrap(fast: Any, before: list[int], after: list[int]) -> None:
    """Has Transformers put these ids around a text."""
    marks = {f"id{token}": token for token in before + after}  # A template cannot spell every piece.
    fast.post_processor = processors.TemplateProcessing(
        [*(f"id{token}" for token in before), "$A", *(f"id{token}" for token in after)],
        special_tokens=[{"id": mark, "ids": [x], "tokens": [fast.id_to_token(x)]} for mark, x in marks.items()],
    )


def wrapping(fast: Any) -> tuple[list[int], list[int]]:
    """The ids that Transformers puts before a text, and those that it puts after it."""
    text = tokenizers.Tokenizer(models.WordLevel({"text": 0})).encode("text")
    whole = fast.post_processor.process(text) if fast.post_processor else text
    place = whole.special_tokens_mask.index(0)
    return whole.ids[:place], whole.ids[place + 1 :]


def tokenizer_files(
    tokenizer: Tokenizer, family: str, start: int, padding: int, start_prompts: bool
) -> dict[str, bytes]:
    settings: dict[str, Any] = {"clean_up_tokenization_spaces": tokenizer.tidies_spaces}
    if family == "marian":
        files, settings["tokenizer_class"] = _marian_files(tokenizer), "MarianTokenizer"
    else:
        if isinstance(tokenizer, SentencePiece):
            fast = converted(sentencepiece_model(tokenizer.files["tokenizer.model"]))
        else:
            fast = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"].decode())
        around = ([], [tokenizer.end_id]) if family == "t5" else ([start] if start_prompts else [], [])
        if wrapping(fast) != around:
            wrap(fast, *around)
        roles = {"eos_token": tokenizer.end_id, "pad_token": padding} | ({} if family == "t5" else {"bos_token": start})
        added = fast.get_added_tokens_decoder()  # Any other piece that got a role would be cut out of words too.
        settings |= {role: added[token].content for role, token in roles.items() if token in added}
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if tokenizer.tidies_spaces:
            settings[TIDY_BPE] = True
        files = {"tokenizer.json": fast.to_str().encode()}
    settings |= tokenizer.passed_on.get("tokenizer_config.json", {})
    if isinstance(settings.get("chat_template"), str):
        files = files | {"chat_template.jinja": settings.pop("chat_template").encode()}
    return files | {"tokenizer_config.json": json.dumps(settings).encode()}
