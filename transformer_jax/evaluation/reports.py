"""Scores of a model on a whole test set."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import sacrebleu

from transformer_jax.config.fields import require
from transformer_jax.data.tokenizers import Ids
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.decoding.translation import Translator
from transformer_jax.evaluation.likelihood import perplexity, score_texts


def bleu_metric(tokenizer: str) -> sacrebleu.BLEU:
    return sacrebleu.BLEU(tokenize=tokenizer, force=tokenizer == "none")


def translation_scores(hypotheses: Sequence[str], references: Sequence[str], tokenizer: str) -> dict[str, Any]:
    """What the `sacrebleu` command gives for the same text."""
    bleu = bleu_metric(tokenizer)
    return {
        "bleu": bleu.corpus_score(hypotheses, [references]).score,
        "chrf": sacrebleu.CHRF().corpus_score(hypotheses, [references]).score,
        "signature": str(bleu.get_signature()),
        "sentences": len(references),
    }


def evaluate_translation(translator: Translator, pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    require(pairs, "There are no sentences to evaluate on.", "Give at least one.")
    hypotheses = [best.text for best, *_ in translator([source for source, _ in pairs])]
    return translation_scores(hypotheses, [reference for _, reference in pairs], translator.options.bleu_tokenizer)


def encode_documents(runtime: Runtime, documents: Iterable[Iterable[str]]) -> tuple[list[Ids], int]:
    """The ids of documents that come in parts, and their size in bytes."""
    texts, size = [], 0
    for parts in map(list, documents):
        texts.append([token for ids in runtime.tokenizer.encode(parts) for token in ids])
        size += sum(len(part.encode()) for part in parts)
    require(any(texts), "There is no text to evaluate on.", "Give some.")
    return texts, size


def evaluate_text(
    runtime: Runtime, documents: Iterable[Iterable[str]], context: int = 0, stride: int = 0
) -> dict[str, Any]:
    """The loss in nats a token. By default the windows are as long as in training, and do not overlap."""
    runtime.require_encoder(False, "be evaluated on plain text")
    context = context or runtime.config.data.max_length
    texts, size = encode_documents(runtime, documents)
    nats, tokens = (
        -math.fsum(map(math.fsum, score_texts(runtime, texts, context, stride or context))),
        sum(map(len, texts)),
    )
    return {
        "loss": nats / tokens,
        "perplexity": perplexity(nats / tokens),
        "bits_per_byte": nats / math.log(2) / size,
        "tokens": tokens,
        "context": context,
        "stride": stride or context,
    }
