"""Finds or makes the tokenizer and the token cache of a corpus. Both are stored under a hash of what they come from."""

import itertools
import logging

from etils import epath

from transformer_jax.config import Config
from transformer_jax.data.cache import cache_key, is_whole, open_cache, write_cache
from transformer_jax.data.chat import template_of
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.token_files import is_token_file
from transformer_jax.data.tokenizers.tokenizer import Tokenizer, started
from transformer_jax.data.tokenizers.training import as_tokenizer, train_tokenizer
from transformer_jax.data.validate import log_text
from transformer_jax.errors import UserError
from transformer_jax.files import write_whole

logger = logging.getLogger(__name__)


def _reading(config: Config) -> list[object]:
    data = config.data
    options = [config.model.has_encoder, data.encoding, data.source_column, data.target_column, data.documents]
    later = [data.text_version, data.format, data.header, data.quotes]
    # What a run stored under the first version keeps its name.
    return [*options, *later * (later != [1, "auto", "auto", "auto"])]


def ensure_tokenizer(cache: epath.Path, config: Config, corpus: Corpus, fingerprints: dict[str, str]) -> Tokenizer:
    training = {field: digest for field, digest in fingerprints.items() if field.startswith("data.train")}
    for name in filter(is_token_file, [name for split in corpus.splits.values() for name in split.text]):
        cause = f"{name} holds token ids, and no tokenizer says what they stand for."
        raise UserError(cause, "Name the one that made it, as in --data.tokenizer_from=openai-community/gpt2.")
    rules = [config.data.tokenizer, config.data.vocab_size, *{config.data.byte_fallback} - {"auto"}]
    path = cache / f"{cache_key(training, _reading(config), *rules)}.model"
    if path.exists():
        return as_tokenizer(path.read_bytes())
    translates = config.model.has_encoder
    if translates and "dev" in corpus.splits:
        sum(1 for _ in corpus.pairs("dev"))  # A mistake in the small files should not wait for the large ones.
    texts = itertools.chain.from_iterable(corpus.pairs("train") if translates else corpus.documents("train"))
    tokenizer = train_tokenizer(texts, config.data, lossless=not translates)
    write_whole(path, tokenizer.files["tokenizer.model"])
    return tokenizer


def _layout(config: Config, corpus: Corpus, tokenizer: Tokenizer) -> list[object] | None:
    """What else a language model's tokens depend on."""
    parts = [(split, label, len(names)) for split, own in corpus.parts.items() for label, names in own.items()]
    if not any(corpus.files_with_answers(split.text) for split in corpus.splits.values()):
        return [parts] if parts else None
    return [parts, config.data.max_length, started([0], config, tokenizer), template_of(tokenizer), tokenizer.end_ids]


def ensure_tokens(
    cache: epath.Path, config: Config, corpus: Corpus, fingerprints: dict[str, str], tokenizer: Tokenizer
) -> epath.Path:
    """The folder to give to `open_cache`."""
    pairs = (
        [config.data.max_length, config.decode.prefix]
        if config.model.has_encoder
        else _layout(config, corpus, tokenizer)
    )
    folder = cache / cache_key(fingerprints, _reading(config), tokenizer.fingerprint(), tokenizer.end_id, pairs)
    if not is_whole(folder):
        logger.info("Tokenizing the corpus.")
        write_cache(folder, corpus, tokenizer, config)
    log_text(corpus, open_cache(folder), tokenizer, config)
    return folder
