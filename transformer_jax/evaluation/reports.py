"""Scores of a model on a whole test set."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import sacrebleu

from transformer_jax.config.fields import require
from transformer_jax.data.scripts import advise_bleu_tokenizer, suited_bleu_tokenizer
from transformer_jax.data.tokenizers import Ids
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.decoding.translation import Translator
from transformer_jax.errors import UserError
from transformer_jax.evaluation.likelihood import perplexity, score_texts

logger = logging.getLogger(__name__)


def bleu_metric(tokenizer: str) -> sacrebleu.BLEU:
    try:
        return sacrebleu.BLEU(tokenize=tokenizer, force=tokenizer == "none")
    except RuntimeError:
        raise UserError(
            f"The BLEU tokenizer {tokenizer} needs MeCab, which is not installed.",
            "Install the `japanese` extra, or use the tokenizer char.",
        ) from None


def translation_scores(
    hypotheses: Sequence[str], references: Sequence[str], tokenizer: str, more: Sequence[Sequence[str]] = ()
) -> dict[str, Any]:
    """What the `sacrebleu` command gives for the same text. `more` has further sets of references."""
    bleu, sets = bleu_metric(tokenizer), [references, *more]
    return {
        "bleu": bleu.corpus_score(hypotheses, sets).score,
        "chrf": sacrebleu.CHRF().corpus_score(hypotheses, sets).score,
        "signature": str(bleu.get_signature()),
        "sentences": len(references),
    }


def evaluate_translation(translator: Translator, rows: Sequence[Sequence[str]], choose: bool = False) -> dict[str, Any]:
    """A row is a source and its references. With `choose`, BLEU gets a tokenizer that suits their script."""
    require(rows, "There are no sentences to evaluate on.", "Give at least one.")
    sources, references, *more = zip(*rows, strict=True)
    tokenizer: str = translator.options.bleu_tokenizer
    if choose and (suited := suited_bleu_tokenizer(references, tokenizer)) != tokenizer:
        logger.warning(
            f"The references have no spaces between words, so BLEU uses the tokenizer {suited} in place of "
            f"{tokenizer}. --bleu_tokenizer names another."
        )
        tokenizer = suited
    advise_bleu_tokenizer(references, tokenizer, "--bleu_tokenizer")
    bleu_metric(tokenizer)  # A missing library should not wait for the translations.
    return translation_scores([best.text for best, *_ in translator(sources)], references, tokenizer, more)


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
