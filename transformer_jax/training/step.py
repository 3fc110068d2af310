"""The pure functions that a strategy compiles: one update, and one batch of dev loss."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from transformer_jax.config import Config
from transformer_jax.data.batches import row_layout
from transformer_jax.data.rows import Batch
from transformer_jax.model.parameters import Parameters, init_parameters, to_variables
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.dropout import row_keys
from transformer_jax.ops.kernels import kernel_obstacle
from transformer_jax.ops.losses import cross_entropy, token_log_probabilities
from transformer_jax.parallel.strategies import Pmap, Strategy
from transformer_jax.training.optimizers import learning_rate, make_optimizer

logger = logging.getLogger(__name__)

Total = Callable[[Any], Any]


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Updates done.
    parameters: Parameters
    optimizer: optax.OptState


def initial_state(config: Config, parameters: Parameters | None = None) -> TrainState:
    parameters = parameters or init_parameters(config.model, config.train.seed)
    return TrainState(jnp.zeros((), jnp.int32), parameters, make_optimizer(config).init(parameters))


def _cpu_tokens(config: Config) -> int:
    """Few enough for the activations to stay in cache, yet enough to repay a pass over the weights."""
    return max(512, 2 * config.model.d_model)


def micro_batch_rows(config: Config, platform: str) -> int:
    """The most rows that a device handles at once."""
    tokens = config.train.micro_batch_tokens or (_cpu_tokens(config) if platform == "cpu" else 16384)
    return max(1, tokens // config.data.max_length)


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """A config's steps, cut to suit some devices.

    Attributes:
      config: with the attention kernel that will really be used.
      layout: which row of the global batch goes where, as [shards, micro-batches, rows].
      chunk_tokens: how many tokens' logits exist at once.
      share_optimizer: whether devices split the optimizer's work. On accelerators the exchange would cost more.
    """

    config: Config
    layout: np.ndarray
    chunk_tokens: int
    share_optimizer: bool = False

    @classmethod
    def fitted(cls, config: Config, strategy: Strategy) -> "Steps":
        if obstacle := kernel_obstacle(config.model, strategy.platform):
            logger.warning(f"Using XLA's attention, not {config.model.attention_kernel}: {obstacle}.")
            config = config.override({"model.attention_kernel": "xla"})
        most_rows = micro_batch_rows(config, strategy.platform)
        chunk_tokens = _cpu_tokens(config) if strategy.platform == "cpu" else 4096
        shards_seen = 1 if isinstance(strategy, Pmap) else strategy.shards
        share_optimizer = isinstance(strategy, Pmap) and strategy.platform == "cpu" and strategy.shards > 1
        layout = row_layout(config.batch_rows, strategy.shards, most_rows)
        return cls(config, layout, chunk_tokens * shards_seen, share_optimizer)

    def _forward(self, variables: Any, batch: Batch, keys: Array | None) -> tuple[Array, Any]:
        model = Transformer(self.config.model).bind(variables)
        return model.hidden(batch.target, batch.source, keys), model.output()

    def loss_and_gradients(
        self, parameters: Parameters, step: Array, batch: Batch, total: Total
    ) -> tuple[Array, Parameters, Array]:
        """The mean loss of the global batch's target tokens, its gradient, and the number of those tokens."""
        train = self.config.train
        tokens = total(jnp.sum(batch.target.segments > 0))
        keys = row_keys(train.seed, step, batch.rows.ravel()).reshape(*batch.rows.shape, 2)
        variables, to_stored = jax.vjp(lambda stored: to_variables(stored, self.config.model), parameters)

        def loss(variables: Any, micro: Batch, keys: Array) -> Array:
            weights = (micro.target.segments > 0) / jnp.maximum(tokens, 1)
            hidden, output = self._forward(variables, micro, keys)
            return cross_entropy(hidden, output, micro.labels, weights, train.label_smoothing, self.chunk_tokens)

        def accumulate(sums: Any, inputs: tuple[Batch, Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, jax.value_and_grad(loss)(variables, *inputs)), None

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, variables)
        (value, gradients), _ = jax.lax.scan(accumulate, zeros, (batch, keys))
        return *total((value, to_stored(gradients)[0])), tokens

    def train(
        self, state: TrainState, inputs: tuple[Batch, Array], total: Total
    ) -> tuple[TrainState, dict[str, Array]]:
        """One update. Beside the batch come the hosts' votes to stop, so that all stop at the same step."""
        batch, votes = inputs
        step = state.step + 1
        loss, gradients, tokens = self.loss_and_gradients(state.parameters, step, batch, total)
        update = make_optimizer(self.config, self.share_optimizer).update
        direction, optimizer = update(gradients, state.optimizer, state.parameters)
        rate = learning_rate(self.config, step)
        parameters = jax.tree.map(lambda value, change: value - rate * change, state.parameters, direction)
        results = {
            "loss": loss,
            "learning_rate": rate,
            "gradient_norm": optax.tree.norm(gradients),
            "tokens": tokens,
            "votes": total(votes.sum()),
        }
        return TrainState(step, parameters, optimizer), results

    def evaluate(self, parameters: Parameters, batch: Batch, total: Total) -> tuple[None, tuple[Array, Array]]:
        """The summed negative log-likelihood, with no dropout and no smoothing, and the number of tokens."""
        variables = to_variables(parameters, self.config.model)

        def one(micro: Batch) -> Array:
            hidden, output = self._forward(variables, micro, None)
            scores = token_log_probabilities(hidden, output, micro.labels, self.chunk_tokens)
            return -jnp.sum(scores, where=micro.target.segments > 0)

        return None, total((jax.lax.map(one, batch).sum(), jnp.sum(batch.target.segments > 0)))
