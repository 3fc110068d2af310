"""The metrics of studies. Each gives counts that add up over sentences, so that the sentences can be resampled."""

import math
from collections.abc import Sequence

import sacrebleu

from transformer_jax import components
from transformer_jax.evaluation.bleu import bleu_metric

_CHRF = sacrebleu.CHRF()


def _bleu_score(counts: Sequence[float]) -> float:
    return bleu_metric("none")._compute_score_from_stats([int(count) for count in counts]).score


def _chrf_score(counts: Sequence[float]) -> float:
    return _CHRF._compute_score_from_stats([int(count) for count in counts]).score


def _ratio(counts: Sequence[float]) -> float:
    return counts[0] / max(counts[1], 1)


@components.register("metric", "bleu")
@components.metric(higher_is_better=True, combine=_bleu_score, title="BLEU")
def bleu(hypothesis: str, reference: str, bleu_tokenizer: str) -> list[int]:
    """BLEU (Papineni et al. 2002), from sacreBLEU's own counts of n-grams."""
    return bleu_metric(bleu_tokenizer)._extract_corpus_statistics([hypothesis], [[reference]])[0]


@components.register("metric", "chrf")
@components.metric(higher_is_better=True, combine=_chrf_score, title="chrF")
def chrf(hypothesis: str, reference: str) -> list[int]:
    """chrF (Popović 2015), from sacreBLEU's own counts of character n-grams."""
    return _CHRF._extract_corpus_statistics([hypothesis], [[reference]])[0]


@components.register("metric", "perplexity")
@components.metric(
    higher_is_better=False, combine=lambda counts: math.exp(min(_ratio(counts), 300)), title="Perplexity"
)
def perplexity(nats: float, tokens: int) -> list[float]:
    """The exponential of the loss of a token. It cannot be compared between tokenizers."""
    return [nats, tokens]


@components.register("metric", "bits_per_byte")
@components.metric(higher_is_better=False, combine=lambda counts: _ratio(counts) / math.log(2), title="Bits per byte")
def bits_per_byte(nats: float, size: float) -> list[float]:
    """The loss in bits over the size of the text, whatever the tokenizer."""
    return [nats, size]
