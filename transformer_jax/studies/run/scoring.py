"""Scores a finished run sentence by sentence, on the test set or else on the dev set."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from transformer_jax.config import Config
from transformer_jax.data.corpus import Corpus, Example
from transformer_jax.data.task_files import read_task
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.decoding.translation import Translator, encode_sources
from transformer_jax.evaluation.bleu import translation_scores
from transformer_jax.evaluation.likelihood import score_pairs, score_texts
from transformer_jax.evaluation.reports import score_examples
from transformer_jax.evaluation.statistics import metric_named
from transformer_jax.evaluation.tasks import answer, asked
from transformer_jax.files import write_whole
from transformer_jax.loading.models import load_bundle
from transformer_jax.studies.plan.inputs import scored_pairs

Pairs = list[tuple[str, str]]
Sentences = list[dict[str, Any]]  # Each has what a metric may ask for.

_LENGTH_BINS, _JOINED, _TEXT_BLOCKS = 5, 8, 200


def _joined(pairs: Pairs, lengths: list[int], beyond: int, limit: int) -> Pairs:
    """Consecutive pairs run together, until the source is longer than any that was trained on."""
    joined, start = [], 0
    for end in range(1, len(pairs) + 1):
        if (length := sum(lengths[start:end]) - (end - start - 1)) > beyond:
            sources, references = zip(*pairs[start:end], strict=True)
            joined += [(" ".join(sources), " ".join(references))] * (length < limit)
            start = end
        if len(joined) == 4 * _JOINED:
            break
    return joined


def _translation(runtime: Runtime, pairs: Pairs, folder: epath.Path) -> tuple[Sentences, dict[str, Any]]:
    config, options = runtime.config, runtime.config.decode
    translator, bleu = Translator(runtime, options), metric_named("bleu")

    def lengths_of(pairs: Pairs) -> list[int]:
        return [len(ids) for ids in encode_sources(runtime, [source for source, _ in pairs], options.prefix)]

    def translated(pairs: Pairs) -> Sentences:
        found = translator([source for source, _ in pairs])
        return [
            {"source": source, "hypothesis": best.text, "reference": target, "bleu_tokenizer": options.bleu_tokenizer}
            for (source, target), (best, *_) in zip(pairs, found, strict=True)
        ]

    sentences, (sources, references) = translated(pairs), zip(*pairs, strict=True)
    write_whole(folder / "translations.txt", "".join(f"{sentence['hypothesis']}\n" for sentence in sentences))
    for sentence, scores in zip(sentences, score_pairs(runtime, sources, references, options.prefix), strict=True):
        sentence |= {"nats": -math.fsum(scores), "tokens": len(scores), "size": len(sentence["reference"].encode())}

    lengths, counts = np.array(lengths_of(pairs)), np.array(bleu.counts(sentences, {}))
    order, longer = np.argsort(lengths, kind="stable"), int((lengths > config.data.max_length).sum())
    bins = [*np.array_split(order[: len(order) - longer], _LENGTH_BINS), order[len(order) - longer :]]
    by_length = [[lengths[b].mean(), bleu(counts[b].sum(0))] for b in bins if len(b) >= min(_JOINED, len(order))]
    joined = (
        _joined(pairs, lengths.tolist(), config.data.max_length, config.model.max_positions) if longer < _JOINED else []
    )
    if joined:
        by_length.append([np.mean(lengths_of(joined)), bleu(np.sum(bleu.counts(translated(joined), {}), axis=0))])
    signature = translation_scores(references[:1], references[:1], options.bleu_tokenizer)["signature"]
    return sentences, {"by_length": by_length, "joined": bool(joined), "signature": signature}


def _language(runtime: Runtime, examples: Iterable[Example]) -> tuple[Sentences, dict[str, Any]]:
    context = runtime.config.data.max_length
    ids, nats, size, texts = score_examples(runtime, examples, context, context)
    # Blocks of equal size in bytes stand in for sentences. They pair up whatever the tokenizer and the context.
    distinct, places = np.unique(ids, return_inverse=True)
    widths = np.array([len(runtime.tokenizer.piece(token)) for token in distinct.tolist()])[places]
    block = (np.cumsum(widths) - 1) * _TEXT_BLOCKS // widths.sum()
    sums = [np.bincount(block.clip(0), x, _TEXT_BLOCKS).tolist() for x in (nats, None, widths * size / widths.sum())]
    blocks = [dict(zip(("nats", "tokens", "size"), row, strict=True)) for row in zip(*sums, strict=True)]
    if not any(texts):
        return blocks, {"by_length": []}

    longer = min(2 * context, runtime.config.model.max_positions)
    windows = [ids[: 64 * longer] for ids in texts[:1024]]
    losses = -np.concatenate(score_texts(runtime, windows, longer, longer))
    places = np.concatenate([np.arange(len(ids)) % longer for ids in windows])
    bins = [places * 4 // context == number for number in range(8)]
    return blocks, {"by_length": [[places[b].mean(), losses[b].mean()] for b in bins if b.any()]}


def measure(
    config: Config, folder: epath.Path, corpus: Corpus, split: str, metrics: Sequence[str], tasks: Mapping[str, str]
) -> dict[str, Any]:
    """Of the weights that the recipe selects, which it does on the dev set alone. `config` says how to decode."""
    bundle = load_bundle(folder)
    runtime = Runtime(bundle._replace(config=dataclasses.replace(bundle.config, decode=config.decode)))
    if config.model.has_encoder:
        sentences, facts = _translation(runtime, scored_pairs(corpus, split), folder)
    else:
        sentences, facts = _language(runtime, corpus.examples(split))
    settings = dict(config.train.settings)
    counts: dict[str, Any] = {
        name: metric_named(name).counts(sentences, settings) for name in metrics if name not in tasks
    }
    for name, spec in tasks.items():
        counts[name] = [[int(record["correct"]), 1] for record in answer(runtime, asked(read_task(spec)))]
    scores = {name: metric_named(name)(np.sum(rows, axis=0)) for name, rows in counts.items()}
    return facts | {"split": split, "counts": counts, "scores": scores}
