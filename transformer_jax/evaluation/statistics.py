"""Metrics as functions of counts that add up over sentences, so that sentences can be resampled."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sacrebleu

from transformer_jax.evaluation.likelihood import perplexity
from transformer_jax.evaluation.reports import bleu_metric

Metric = Callable[[np.ndarray], float]


def sentence_counts(hypotheses: Sequence[str], references: Sequence[str], tokenizer: str) -> dict[str, Any]:
    """sacreBLEU's own n-gram counts for each sentence, which its paired bootstrap resamples too."""
    metrics = {"bleu": bleu_metric(tokenizer), "chrf": sacrebleu.CHRF()}
    return {name: metric._extract_corpus_statistics(hypotheses, [references]) for name, metric in metrics.items()}


def _from_counts(metric: Any) -> Metric:
    return lambda total: metric._compute_score_from_stats([int(count) for count in total]).score


# The counts of the last two are (nats, tokens) and (nats, bytes).
METRICS: dict[str, Metric] = {
    "bleu": _from_counts(sacrebleu.BLEU()),
    "chrf": _from_counts(sacrebleu.CHRF()),
    "perplexity": lambda total: perplexity(total[0] / max(total[1], 1)),
    "bits_per_byte": lambda total: total[0] / max(total[1], 1) / math.log(2),
}
