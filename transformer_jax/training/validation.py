"""Dev loss and dev BLEU, as training goes."""

import logging
from typing import Any

import jax
import numpy as np

from transformer_jax.config import Config
from transformer_jax.data.batches import evaluation_batches
from transformer_jax.data.rows import Rows
from transformer_jax.data.tokenizers import Tokenizer
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.decoding.translation import Translator, encode_sources
from transformer_jax.evaluation.likelihood import perplexity
from transformer_jax.evaluation.reports import bleu_metric
from transformer_jax.parallel.strategies import Strategy
from transformer_jax.storage.description import Bundle
from transformer_jax.training.step import Steps, programs

logger = logging.getLogger(__name__)


class Validation:
    def __init__(
        self,
        config: Config,
        steps: Steps,
        strategy: Strategy,
        tokenizer: Tokenizer,
        rows: Rows,
        pairs: list[tuple[str, str]],
    ) -> None:
        self._steps, self._strategy, self._tokenizer, self._rows, self._pairs = steps, strategy, tokenizer, rows, pairs
        self._config, self._evaluate = config, programs(steps, strategy).evaluate
        if pairs and config.parallel.group > 1:
            logger.info("Dev BLEU is left out: decoding would put the whole model on one device.")
            self._pairs = []

    def __call__(self, parameters: Any) -> dict[str, float]:
        steps, strategy = self._steps, self._strategy
        nats = tokens = 0.0
        for batch in evaluation_batches(self._rows, self._config.batch_rows, steps.layout[strategy.local_shards]):
            _, (more_nats, more_tokens) = self._evaluate(parameters, strategy.put(batch))
            nats, tokens = nats + float(more_nats), tokens + int(more_tokens)
        scores = {"dev_loss": nats / tokens, "dev_perplexity": perplexity(nats / tokens), "dev_tokens": int(tokens)}
        return scores | {"dev_bleu": self._bleu(parameters)} if self._pairs else scores

    def _bleu(self, parameters: Any) -> float:
        config = self._config.override({"decode.beam_size": 1})
        on_host = jax.tree.map(lambda array: np.array(array.addressable_data(0)), parameters)
        runtime = Runtime(Bundle(config, self._tokenizer, on_host))
        sources = encode_sources(runtime, [source for source, _ in self._pairs], config.decode.prefix)
        found = Translator(runtime, config.decode).search(sources)
        hypotheses = [self._tokenizer.decode(best[0][0]) if best else "" for best in found]
        references = [reference for _, reference in self._pairs]
        return bleu_metric(config.decode.bleu_tokenizer).corpus_score(hypotheses, [references]).score
