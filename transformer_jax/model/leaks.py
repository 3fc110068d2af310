"""Whether a model's output at a token depends on what it may not see: later tokens, or other documents in its row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax.config import ModelConfig
from transformer_jax.model.inputs import Sequences
from transformer_jax.model.parameters import Parameters, init_parameters, to_variables
from transformer_jax.model.transformer import Transformer

TOLERANCE = 2e-4  # Of a change, against the root mean square of the output.


class _Trial(NamedTuple):
    """A row in which some tokens are replaced. The output at the `watched` ones must stay as it was."""

    name: str
    segments: np.ndarray
    replaced: np.ndarray
    watched: np.ndarray
    when: str


def _trials(length: int) -> list[_Trial]:
    places = np.arange(length)
    whole = np.ones(length, np.int32)
    # A chunked layer can go wrong at a chunk's border or inside it, so there are round cuts and odd ones.
    cuts = {1, 2, 3, 7, 12, 37, 60, 100, length // 2 + 3, length - 1, *(4**n for n in range(1, 11)), 32, 128, 512}
    trials = [
        _Trial(
            "causality",
            whole,
            places >= cut,
            places < cut,
            f"when only the tokens from {cut} on do. It sees the future",
        )
        for cut in sorted(cut for cut in cuts if 0 < cut < length)
    ]
    ends = [int(share * length) | 1 for share in (0.27, 0.71, 0.93)]
    packed = ((1 + np.searchsorted(ends, places, side="right")) % 4).astype(np.int32)  # Three documents, and padding.
    leak = "when another document is packed {} it. Documents leak: use context.mask or context.segments"
    inside = (ends[0] + ends[1]) // 2
    return [
        *trials,
        _Trial("packing", packed, packed == 1, packed > 1, leak.format("before")),
        _Trial("packing", packed, packed % 3 == 0, packed % 3 > 0, leak.format("after")),
        _Trial(
            "causality",
            packed,
            (packed == 2) & (places >= inside),
            (packed == 2) & (places < inside),
            "when only later tokens of its document do. It sees the future",
        ),
    ]


def _positions(segments: np.ndarray) -> np.ndarray:
    places = np.arange(len(segments))
    starts = np.maximum.accumulate(np.where(np.diff(segments, prepend=-1) != 0, places, 0))
    return np.where(segments > 0, places - starts, 0).astype(np.int32)


def noisy_parameters(config: ModelConfig) -> Parameters:
    """Fresh ones with noise added, so that no gate that starts at 0 hides a mistake."""
    rng, fresh = np.random.default_rng(0), jax.jit(lambda: init_parameters(config))()
    deviation = min(0.1, config.d_model**-0.5)
    return jax.tree.map(lambda x: np.asarray(x) + deviation * rng.standard_normal(x.shape, np.float32), fresh)


def find_leaks(config: ModelConfig, parameters: Parameters, length: int) -> dict[str, str]:
    """For `causality` and `packing`, where each fails in rows of this length, in evaluation or in training."""
    rng, trials = np.random.default_rng(0), _trials(length)
    tokens = rng.integers(config.vocab_size, size=length, dtype=np.int32)
    others = (tokens + rng.integers(1, max(2, config.vocab_size), length, np.int32)) % config.vocab_size

    @jax.jit
    def outputs(parameters: Parameters, target: Sequences, source: Sequences) -> Any:
        model = Transformer(config).bind(to_variables(parameters, config))
        keys = None, jnp.ones((1, 2), jnp.uint32)
        return jnp.stack([model.hidden(target, source if config.has_encoder else None, key)[0] for key in keys])

    def run(trial: _Trial, replaced: np.ndarray | bool) -> np.ndarray:
        row = Sequences(
            np.where(replaced, others, tokens)[None], trial.segments[None], _positions(trial.segments)[None]
        )
        # The decoder may see all of its own source.
        source = row if trial.name == "packing" else row._replace(tokens=tokens[None])
        with jax.default_matmul_precision("highest"):
            return np.asarray(outputs(parameters, row, source), np.float32)

    found: dict[str, str] = {}
    unchanged: dict[bytes, np.ndarray] = {}
    for trial in trials:
        if trial.name in found:
            continue
        if (layout := trial.segments.tobytes()) not in unchanged:
            unchanged[layout] = run(trial, False)
        before = unchanged[layout]
        changes = abs(run(trial, trial.replaced) - before).max((0, 2)) / np.sqrt(np.mean(before**2))
        if (wrong := np.flatnonzero(trial.watched & (changes > TOLERANCE))).size:
            token = _positions(trial.segments)[wrong[0]]
            found[trial.name] = f"the output at token {token} changes by {changes[wrong[0]]:.2g} {trial.when}."
    return found
