"""Finds or makes the tokenizer and the token cache of a corpus. Both are stored under a hash of what they come from."""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator

import numpy as np
from etils import epath

from transformer_jax.config import Config
from transformer_jax.config.fields import require
from transformer_jax.data import earlier_formats
from transformer_jax.data.answers import Exchange
from transformer_jax.data.cache import cache_key, encode_pairs, is_whole, open_cache, parts_of, write_cache
from transformer_jax.data.chat import template_of
from transformer_jax.data.corpus import Corpus, texts_of
from transformer_jax.data.overlap import find_overlap, items
from transformer_jax.data.token_files import is_token_file
from transformer_jax.data.tokenizers.tokenizer import Tokenizer, started
from transformer_jax.data.tokenizers.training import as_tokenizer, train_tokenizer
from transformer_jax.data.validate import log_text, require_aligned
from transformer_jax.errors import UserError
from transformer_jax.files import write_whole
from transformer_jax.model.parameters import has_position_table

logger = logging.getLogger(__name__)


def _reading(config: Config) -> list[object]:
    data = config.data
    options = [config.model.has_encoder, data.encoding, data.source_column, data.target_column, data.documents]
    if earlier_formats.apply_to(data):
        return options + earlier_formats.reading_key(data)
    return [*options, data.text_version, data.format, data.header, data.quotes, data.keep_overlap]


def _parts(corpus: Corpus) -> list[object]:
    return [(split, label, len(names)) for split, own in corpus.parts.items() for label, names in own.items()]


def _training_texts(corpus: Corpus) -> Iterator[str]:
    overlaps = find_overlap(corpus)
    if corpus.splits["train"].source:
        yield from itertools.chain.from_iterable(overlaps["train"].rest(corpus.pairs("train")))
    for name, files in corpus.files_by_part("train").items():
        yield from texts_of(overlaps[name].rest(corpus.examples("train", files)))


def _cached_tokenizer(path: epath.Path) -> Tokenizer | None:
    """None if it is absent or damaged."""
    with contextlib.suppress(FileNotFoundError):
        tokenizer, checksum = as_tokenizer(path.read_bytes()), path.with_suffix(".sha256")
        if not checksum.exists():
            return tokenizer if earlier_formats.is_whole_tokenizer(path.read_bytes()) else None
        if tokenizer.fingerprint().encode() == checksum.read_bytes():
            return tokenizer
    return None


def ensure_tokenizer(cache: epath.Path, config: Config, corpus: Corpus, fingerprints: dict[str, str]) -> Tokenizer:
    for name in filter(is_token_file, [name for split in corpus.splits.values() for name in split.text]):
        cause = f"{name} holds token ids, and no tokenizer says what they stand for."
        raise UserError(cause, "Name the one that made it, as in --data.tokenizer_from=openai-community/gpt2.")
    rules = [config.data.tokenizer, config.data.vocab_size, *{config.data.byte_fallback} - {"auto"}]
    if config.data.keep_overlap:
        texts: object = {field: digest for field, digest in fingerprints.items() if field.startswith("data.train")}
    else:
        texts = fingerprints, _parts(corpus)
    path = cache / f"{cache_key(texts, _reading(config), *rules)}.model"
    if tokenizer := _cached_tokenizer(path):
        return tokenizer
    tokenizer = train_tokenizer(_training_texts(corpus), config.data, lossless=not config.model.has_encoder)
    write_whole(path, tokenizer.files["tokenizer.model"])
    write_whole(path.with_suffix(".sha256"), tokenizer.fingerprint())
    return tokenizer


def _layout(config: Config, corpus: Corpus, tokenizer: Tokenizer) -> list[object] | None:
    """What the tokens depend on, besides the text and the tokenizer."""
    if config.model.has_encoder:
        return [config.data.max_length, config.decode.prefix]
    parts = _parts(corpus)
    if not any(corpus.files_with_answers(split.text) for split in corpus.splits.values()):
        return [parts] if parts else None
    return [parts, config.data.max_length, started([0], config, tokenizer), template_of(tokenizer), tokenizer.end_ids]


def ensure_tokens(
    cache: epath.Path, config: Config, corpus: Corpus, fingerprints: dict[str, str], tokenizer: Tokenizer
) -> epath.Path:
    """The folder to give to `open_cache`. One that is damaged is made again."""
    ids = tokenizer.end_id if earlier_formats.apply_to(config.data) else tokenizer.spec()
    layout = _layout(config, corpus, tokenizer)
    if config.data.halve_dev:
        layout = [layout, "half of dev"]
    folder = cache / cache_key(fingerprints, _reading(config), tokenizer.fingerprint(), ids, layout)
    if not is_whole(folder):
        logger.info("Tokenizing the corpus.")
        write_cache(folder, corpus, tokenizer, config)
    splits = open_cache(folder)
    if config.model.has_encoder and not config.data.allow_misaligned:
        require_aligned(splits, corpus, tokenizer, config)
    sides = [side for part in parts_of(splits, "dev").values() if part.source for side in (part.source, part.target)]
    if any(np.diff(side.offsets).max() > config.data.max_length for side in sides):
        require_scorable(corpus, "dev", tokenizer, config)
    log_text(corpus, splits, tokenizer)
    return folder


def longest_input(config: Config) -> float:
    """The most tokens that a model can score. Only a table of positions limits a language model."""
    model = config.sized().model
    return model.max_positions if model.has_encoder or has_position_table(model) else math.inf


def require_scorable(corpus: Corpus, split: str, tokenizer: Tokenizer, config: Config) -> None:
    """No dev or test example is dropped for its length, so one that the model cannot take is refused."""
    limit = longest_input(config)
    if not config.model.has_encoder:
        for item in items(corpus.examples(split), tokenizer):
            if isinstance(item, Exchange):
                item.encode(tokenizer, config, limit)
        return
    for line, sides in enumerate(encode_pairs(list(corpus.pairs(split)), tokenizer, config), 1):
        require(
            (tokens := max(map(len, sides)) + 1) <= limit or not all(sides),
            f"Pair {line:,} of {', '.join(corpus.splits[split].source)} has a side of {tokens:,} tokens, and the "
            f"model takes at most {limit:,}.",
            "Raise --model.max_positions, or split the pair into its sentences.",
        )


def pairs_to_translate(corpus: Corpus, tokenizer: Tokenizer, config: Config) -> list[tuple[str, str]]:
    """Those on which dev BLEU is measured during training."""
    if not config.model.has_encoder or "dev" not in corpus.splits:
        return []
    pairs = (pair for pair in corpus.pairs("dev") if all(pair))
    if earlier_formats.apply_to(config.data):
        pairs = (x for x in pairs if len(encode_pairs([x], tokenizer, config)[0][0]) < config.data.max_length)
    return list(itertools.islice(pairs, config.train.bleu_sentences))
