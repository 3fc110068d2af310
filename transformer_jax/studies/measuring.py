"""Scores a finished run sentence by sentence, on the test set or else on the dev set."""

import importlib.metadata
import math
import pathlib
import platform
import re
import statistics
import subprocess
import tempfile
from typing import Any

import jax
import numpy as np
from etils import epath

from transformer_jax import __version__
from transformer_jax.config import Config
from transformer_jax.data.corpus import find_corpus
from transformer_jax.data.tokenizers import Ids
from transformer_jax.decoding.runtime import Runtime
from transformer_jax.decoding.translation import Translator, encode_sources
from transformer_jax.evaluation.likelihood import score_pairs, score_texts
from transformer_jax.evaluation.reports import encode_documents, translation_scores
from transformer_jax.evaluation.statistics import METRICS, sentence_counts
from transformer_jax.files import write_whole
from transformer_jax.model.parameters import count_parameters
from transformer_jax.storage.loading import load_bundle
from transformer_jax.training.metrics import read_metrics, series

Pairs = list[tuple[str, str]]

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


def _translation(runtime: Runtime, pairs: Pairs, folder: epath.Path) -> dict[str, Any]:
    config, options = runtime.config, runtime.config.decode
    translator = Translator(runtime, options)

    def lengths_of(pairs: Pairs) -> list[int]:
        return [len(ids) for ids in encode_sources(runtime, [source for source, _ in pairs], options.prefix)]

    def translated(pairs: Pairs) -> tuple[list[str], list[str]]:
        return [best.text for best, *_ in translator([source for source, _ in pairs])], [target for _, target in pairs]

    hypotheses, references = translated(pairs)
    write_whole(folder / "translations.txt", "".join(f"{line}\n" for line in hypotheses))
    counts = sentence_counts(hypotheses, references, options.bleu_tokenizer)
    scores = score_pairs(runtime, [source for source, _ in pairs], references, options.prefix)
    counts["perplexity"] = [[-math.fsum(tokens), len(tokens)] for tokens in scores]

    lengths, bleu_counts = np.array(lengths_of(pairs)), np.array(counts["bleu"])
    order, longer = np.argsort(lengths, kind="stable"), int((lengths > config.data.max_length).sum())
    bins = [*np.array_split(order[: len(order) - longer], _LENGTH_BINS), order[len(order) - longer :]]
    by_length = [
        [lengths[b].mean(), METRICS["bleu"](bleu_counts[b].sum(0))] for b in bins if len(b) >= min(_JOINED, len(order))
    ]
    joined = (
        _joined(pairs, lengths.tolist(), config.data.max_length, config.model.max_positions) if longer < _JOINED else []
    )
    if joined:
        by_length.append(
            [np.mean(lengths_of(joined)), translation_scores(*translated(joined), options.bleu_tokenizer)["bleu"]]
        )
    signature = translation_scores(hypotheses[:1], references[:1], options.bleu_tokenizer)["signature"]
    return {"counts": counts, "by_length": by_length, "joined": bool(joined), "signature": signature}


def _language(runtime: Runtime, texts: list[Ids], size: int) -> dict[str, Any]:
    context = runtime.config.data.max_length
    nats = -np.concatenate(score_texts(runtime, texts, context, context))
    # Blocks of equal size in bytes stand in for sentences. They pair up whatever the tokenizer and the context.
    widths = np.array([len(runtime.tokenizer.piece(token)) for ids in texts for token in ids])
    block = (np.cumsum(widths) - 1) * _TEXT_BLOCKS // widths.sum()
    sums = [np.bincount(block.clip(0), x, _TEXT_BLOCKS) for x in (nats, None, widths * size / widths.sum())]
    counts = {"perplexity": np.stack(sums[:2], 1).tolist(), "bits_per_byte": np.stack(sums[::2], 1).tolist()}

    longer = min(2 * context, runtime.config.model.max_positions)
    windows = [ids[: 64 * longer] for ids in texts[:1024]]
    losses = -np.concatenate(score_texts(runtime, windows, longer, longer))
    places = np.concatenate([np.arange(len(ids)) % longer for ids in windows])
    bins = [places * 4 // context == number for number in range(8)]
    return {"counts": counts, "by_length": [[places[b].mean(), losses[b].mean()] for b in bins if b.any()]}


def _commit() -> str | None:
    root = pathlib.Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    try:
        return subprocess.check_output(
            ["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=root, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _hardware() -> str:
    devices, facts = jax.devices(), pathlib.Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", facts.read_text()) if facts.exists() else None
    processor = named[1] if named else platform.machine()
    return f"{len(devices)} x {devices[0].device_kind}" + f" ({processor})" * (devices[0].platform == "cpu")


def measure(config: Config, folder: epath.Path) -> dict[str, Any]:
    """Of the weights that the recipe selects, which it does on the dev set alone."""
    runtime = Runtime(load_bundle(folder))
    with tempfile.TemporaryDirectory() as scratch:
        corpus = find_corpus(config, scratch)
        split = "test" if "test" in corpus.splits else "dev"
        if runtime.config.model.has_encoder:
            result = _translation(runtime, [pair for pair in corpus.pairs(split) if all(pair)], folder)
        else:
            result = _language(runtime, *encode_documents(runtime, corpus.documents(split)))
    libraries = {
        name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "sacrebleu", "sentencepiece")
    }
    return result | {
        "split": split,
        "scores": {name: METRICS[name](np.sum(counts, axis=0)) for name, counts in result["counts"].items()},
        "parameters": count_parameters(runtime.config.model),
        "tokens_per_second": statistics.median(series(read_metrics(folder), "target_tokens_per_second")[1] or [0]),
        "tokenizer": runtime.tokenizer.fingerprint(),
        "versions": ", ".join(
            f"{name} {number}" for name, number in ({"transformer_jax": __version__} | libraries).items()
        ),
        "commit": _commit(),
        "hardware": _hardware(),
    }
