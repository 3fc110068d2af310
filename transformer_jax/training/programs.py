"""Fits the step to some devices, and compiles it."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from transformer_jax.config import Config, registry
from transformer_jax.data.batching import row_layout
from transformer_jax.data.rows import Batch
from transformer_jax.model.kernels import kernel_obstacle
from transformer_jax.model.parameters import Parameters
from transformer_jax.parallel.strategies import Pmap, Strategy, spread
from transformer_jax.training.optimizer import Recipe, recipe_of
from transformer_jax.training.state import initial_state, program_of, state_shapes
from transformer_jax.training.step import Metrics, StepSetup, TrainState, eval_step, train_step

logger = logging.getLogger(__name__)


def _cpu_tokens(config: Config) -> int:
    """Few enough for the activations to stay in cache, yet enough to repay a pass over the weights."""
    return max(512, 2 * config.model.d_model)


def micro_batch_rows(config: Config, platform: str) -> int:
    """The most rows that a device handles at once."""
    tokens = config.train.micro_batch_tokens or (_cpu_tokens(config) if platform == "cpu" else 16384)
    return max(1, tokens // config.data.max_length)


def why_no_kernel(config: Config, platform: str) -> str | None:
    """Why a run cannot use its fused attention kernel, or None if it can."""
    if config.train.log_layers and config.model.attention_kernel != "xla":
        return "train.log_layers reads the scores"
    return kernel_obstacle(config.model, platform)


def fit_step(config: Config, strategy: Strategy) -> StepSetup:
    if obstacle := why_no_kernel(config, strategy.platform):  # A new run was refused, but a resumed one may have moved.
        logger.warning(f"Using XLA's attention, not {config.model.attention_kernel}: {obstacle}.")
        config = config.override({"model.attention_kernel": "xla"})
    is_cpu, is_pmap = strategy.platform == "cpu", isinstance(strategy, Pmap)
    chunk_tokens = (_cpu_tokens(config) if is_cpu else 4096) * (1 if is_pmap else strategy.shards)
    layout = row_layout(config.batch_rows, strategy.shards, micro_batch_rows(config, strategy.platform))
    return StepSetup(program_of(config), layout, chunk_tokens, is_pmap and is_cpu and strategy.shards > 1)


class Programs(NamedTuple):
    """The compiled functions of a run."""

    begin: Callable[[Recipe, Parameters | None], TrainState]
    train: Callable[[TrainState, Any], tuple[TrainState, Metrics]]
    evaluate: Callable[[Parameters, Batch], Any]


@functools.lru_cache(maxsize=8)
def programs(setup: StepSetup, strategy: Strategy) -> Programs:
    """A process traces and compiles them once, however many runs it makes of one architecture."""
    # The state is made in its shards, so that no device ever holds more than its own.
    shardings = strategy.shardings(state_shapes(setup.config))
    return Programs(
        jax.jit(functools.partial(initial_state, setup.config), out_shardings=shardings),
        strategy.compile(functools.partial(train_step, setup), donate=True),
        strategy.compile(functools.partial(eval_step, setup)),
    )


def fresh_state(
    config: Config, setup: StepSetup, strategy: Strategy, parameters: Parameters | None = None
) -> TrainState:
    if parameters is not None:
        parameters = spread(parameters, strategy)
    return programs(setup, strategy).begin(recipe_of(config), parameters)


registry.ON_REDEFINITION.append(programs.cache_clear)
