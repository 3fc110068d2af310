"""A tokenizer in the files that Transformers reads."""

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from transformer_jax.data.tokenizers import Marian, SentencePiece, Tokenizer
from transformer_jax.errors import UserError


def _converted(tokenizer: SentencePiece) -> Any:
    """The same pieces and the same rules, for the tokenizers library."""
    from sentencepiece import sentencepiece_model_pb2

    proto: Any = sentencepiece_model_pb2
    model = proto.ModelProto.FromString(tokenizer.files["tokenizer.model"])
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
    converted = tokenizers.Tokenizer(core)
    converted.normalizer = normalizers.Sequence(steps)
    converted.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="always" if rules.add_dummy_prefix else "never", split=False
    )
    spaces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    converted.decoder = decoders.Sequence(spaces + [decoders.Strip(" ", 1, 0)] * rules.add_dummy_prefix)
    converted.add_special_tokens([p.piece for p in model.pieces if p.type in (p.CONTROL, p.UNKNOWN)])
    return converted


def _marian_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    if isinstance(tokenizer, Marian):
        return tokenizer.files
    if not isinstance(tokenizer, SentencePiece):
        raise UserError("Marian needs a SentencePiece tokenizer, and this model has none.", "Use --format=native.")
    ids = {tokenizer.processor.id_to_piece(token): token for token in range(tokenizer.size)}
    model = tokenizer.files["tokenizer.model"]
    return {"source.spm": model, "target.spm": model, "vocab.json": json.dumps(ids).encode()}


def tokenizer_files(
    tokenizer: Tokenizer, family: str, start: int, padding: int, start_prompts: bool
) -> dict[str, bytes]:
    settings: dict[str, Any] = {"clean_up_tokenization_spaces": False}
    if family == "marian":
        settings["tokenizer_class"] = "MarianTokenizer"
        return _marian_files(tokenizer) | {"tokenizer_config.json": json.dumps(settings).encode()}
    if isinstance(tokenizer, SentencePiece):
        fast = _converted(tokenizer)
        first, last = fast.id_to_token(start), fast.id_to_token(tokenizer.end_id)
        if family == "t5":
            fast.post_processor = processors.TemplateProcessing(["$A", last], special_tokens=[(last, tokenizer.end_id)])
        elif start_prompts:
            fast.post_processor = processors.TemplateProcessing([first, "$A"], special_tokens=[(first, start)])
    else:
        fast = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"].decode())
    names = {"eos_token": tokenizer.end_id, "pad_token": padding} | ({} if family == "t5" else {"bos_token": start})
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast"} | {
        name: fast.id_to_token(x) for name, x in names.items()
    }
    return {"tokenizer.json": fast.to_str().encode(), "tokenizer_config.json": json.dumps(settings).encode()}
