"""What a user should know about a corpus before training on it."""

import itertools
import logging

import numpy as np

from transformer_jax.config import Config
from transformer_jax.data.cache import TokenizedSplit, parts_of
from transformer_jax.data.corpus import Corpus
from transformer_jax.data.scripts import advise_bleu_tokenizer, listed
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_STRETCH, _FIRST_PAIRS, _TOKENS_AT_ONCE = 500, 1000, 1 << 24
# The lengths of true translations correlate at about 0.8 or more, and those of shifted lines at about 0.
_LEAST_CORRELATION = 0.3


def first_misaligned(source_lengths: np.ndarray, target_lengths: np.ndarray) -> int | None:
    """The start of the first stretch of pairs whose lengths have nothing to do with each other."""
    for start in range(0, len(source_lengths) - 49, _STRETCH):
        source, target = source_lengths[start : start + _STRETCH], target_lengths[start : start + _STRETCH]
        if min(source.std(), target.std()) >= 1 and np.corrcoef(source, target)[0, 1] < _LEAST_CORRELATION:
            return start
    return None


def log_summary(splits: dict[str, TokenizedSplit], max_length: int) -> None:
    for name, (source, target, counts) in sorted(splits.items(), reverse=True):
        if splits[name].has_answers:
            learnt = f"{counts['answer_tokens']:,} of which are answers"
            logger.info(f"{name}: {counts['kept']:,} records with {len(target.tokens):,} tokens, {learnt}.")
            continue
        if source is None:
            logger.info(f"{name}: {len(target.tokens):,} tokens in {counts['kept']:,} documents.")
            continue
        lengths = np.diff(source.offsets), np.diff(target.offsets)
        sides = [f"mean {side.mean():.1f}, longest {side.max()}" for side in lengths]
        logger.info(
            f"{name}: kept {counts['kept']:,} pairs; dropped {counts['empty']:,} with an empty side and "
            f"{counts['long']:,} longer than {max_length} tokens. Source tokens: {sides[0]}. Target: {sides[1]}."
        )
        if counts["in_dev"]:
            logger.warning(
                f"{counts['in_dev']:,} dev sentences also occur in the training data, and flatter the dev scores."
            )
        if (start := first_misaligned(*lengths)) is not None:
            logger.warning(
                f"The two sides of {name} look misaligned: from about pair {start + 1:,} their lengths do not go "
                "together. Check that line N of one translates line N of the other."
            )
    if not parts_of(splits, "dev"):
        logger.warning("There is no dev set, so nothing is evaluated and the run stands for its last checkpoint.")


def _unknown_share(tokens: np.ndarray, unknown_id: int | None) -> float:
    starts = range(0, len(tokens) * (unknown_id is not None), _TOKENS_AT_ONCE)
    return sum(int((tokens[start : start + _TOKENS_AT_ONCE] == unknown_id).sum()) for start in starts) / len(tokens)


def log_text(corpus: Corpus, splits: dict[str, TokenizedSplit], tokenizer: Tokenizer, config: Config) -> None:
    """Tells how the text fares with the tokenizer. To read its start also tells which columns were taken."""
    for name, split in sorted(splits.items(), reverse=True):
        if split.source is None or split.has_answers:
            parts = itertools.chain.from_iterable(corpus.documents(name.partition(".")[0]))
            sides = {"text": (split.source or split.target, list(itertools.islice(parts, 4)))}
        else:
            sources, targets = zip(*itertools.islice(corpus.pairs(name), _FIRST_PAIRS), strict=True)
            sides = {"source": (split.source, [*sources]), "target": (split.target, [*targets])}
            if name == "dev" and config.train.bleu_sentences:
                advise_bleu_tokenizer(targets, config.decode.bleu_tokenizer, "--decode.bleu_tokenizer")
        for side, (ragged, first) in sides.items():
            if share := _unknown_share(ragged.tokens, tokenizer.unknown_id):
                lacking = tokenizer.lacking("".join(first), source=side == "source")
                logger.warning(
                    f"{name}: {100 * share:.3g}% of the {side} tokens are unknown. The model can neither read nor "
                    f"write what its tokenizer lacks{', such as ' * bool(lacking)}{listed(lacking)}."
                )
            elif name == "train" and side == "target":
                _log_rewritten(first, tokenizer)


def _log_rewritten(targets: list[str], tokenizer: Tokenizer) -> None:
    """A tokenizer that was made elsewhere may normalise text, and the model then learns to write it so."""
    back = map(tokenizer.decode, tokenizer.encode(targets))
    changed = [(old, new) for old, new in zip(targets, back, strict=True) if old.split() != new.split()]
    if changed:
        logger.warning(
            f"The tokenizer rewrites {len(changed):,} of the first {len(targets):,} targets: "
            f"{changed[0][0]!r} becomes {changed[0][1]!r}."
        )
