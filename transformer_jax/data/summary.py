"""What a user should know about a corpus before training on it."""

import logging

import numpy as np

from transformer_jax.data.token_cache import TokenizedSplit

logger = logging.getLogger(__name__)

_STRETCH = 500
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
    if "dev" not in splits:
        logger.warning("There is no dev set, so nothing is evaluated and the run stands for its last checkpoint.")
