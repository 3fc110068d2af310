"""The pure functions that a strategy compiles: one update, and one batch of dev loss."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int

from transformer_jax.config import Config, registry
from transformer_jax.config.fields import Affects
from transformer_jax.config.tree import setting_named
from transformer_jax.data.batching import row_layout
from transformer_jax.data.rows import Batch
from transformer_jax.errors import UserError
from transformer_jax.model.kernels import kernel_obstacle
from transformer_jax.model.parameters import (
    Parameters,
    flatten,
    init_parameters,
    parameter_shapes,
    to_variables,
    unflatten,
)
from transformer_jax.model.transformer import Transformer
from transformer_jax.ops.dropout import row_keys
from transformer_jax.ops.losses import Output, output_logits, token_log_probabilities
from transformer_jax.ops.matmul import at_precision
from transformer_jax.parallel.strategies import Pmap, Strategy
from transformer_jax.training import auxiliary
from transformer_jax.training.freezing import Trained
from transformer_jax.training.logging import diagnostics
from transformer_jax.training.optimizer import Recipe, call_chosen, learning_rate, make_optimizer, recipe_of

logger = logging.getLogger(__name__)

Total = Callable[..., Any]
Results = dict[str, Array]


class TrainState(NamedTuple):
    step: Int[Array, ""]  # Updates done.
    parameters: Parameters
    optimizer: optax.OptState
    recipe: Recipe


def initial_state(config: Config, recipe: Recipe, parameters: Parameters | None = None) -> TrainState:
    if not parameters or config.model.adapter != "none":  # A model to start from has all but the adapter.
        fresh = init_parameters(config.model, recipe["seed"])
        parameters = unflatten(flatten(fresh) | flatten(parameters), fresh)
    optimizer = make_optimizer(config, learning_rate(config, 1, recipe), recipe)
    return TrainState(jnp.zeros((), jnp.int32), parameters, optimizer.init(parameters), recipe)


def program_of(config: Config) -> Config:
    """The config with only what shapes the compiled step. Runs that agree on it share their compilations."""

    def shapes_it(name: str) -> bool:
        field, group = setting_named(name), name.partition(".")[0]
        is_recipe = field.affects >= Affects.TRAINING and group not in ("data", "decode") and not field.traced
        return (
            (is_recipe and name != "train.init_from")
            or group == "model"
            or name in ("data.max_length", "train.log_layers")
        )

    return Config().override({name: value for name, value in config.flat().items() if shapes_it(name)})


@functools.cache
def _state_shapes(program: Config) -> TrainState:
    return jax.eval_shape(
        functools.partial(initial_state, program), recipe_of(program), parameter_shapes(program.model)
    )


def state_shapes(config: Config) -> TrainState:
    return _state_shapes(program_of(config))


def _learnt(batch: Batch) -> Array:
    return (batch.target.segments > 0) & (batch.labels >= 0)


def _cpu_tokens(config: Config) -> int:
    """Few enough for the activations to stay in cache, yet enough to repay a pass over the weights."""
    return max(512, 2 * config.model.d_model)


def micro_batch_rows(config: Config, platform: str) -> int:
    """The most rows that a device handles at once."""
    tokens = config.train.micro_batch_tokens or (_cpu_tokens(config) if platform == "cpu" else 16384)
    return max(1, tokens // config.data.max_length)


@dataclasses.dataclass(frozen=True)
class Steps:
    """A config's steps, cut to suit some devices.

    Attributes:
      config: what `program_of` leaves, with the attention kernel that will really be used.
      layout: which row of the global batch goes where, as [shards, micro-batches, rows].
      chunk_tokens: how many tokens' logits exist at once.
      share_optimizer: whether devices split the optimizer's work. On accelerators the exchange would cost more.
    """

    config: Config
    layout: np.ndarray = dataclasses.field(compare=False)  # The batch's shape tells jit of it.
    chunk_tokens: int
    share_optimizer: bool = False

    @classmethod
    def fitted(cls, config: Config, strategy: Strategy) -> "Steps":
        watched = config.train.log_layers and config.model.attention_kernel != "xla"
        if (
            obstacle := kernel_obstacle(config.model, strategy.platform)
            or "train.log_layers reads the scores" * watched
        ):
            logger.warning(f"Using XLA's attention, not {config.model.attention_kernel}: {obstacle}.")
            config = config.override({"model.attention_kernel": "xla"})
        most_rows = micro_batch_rows(config, strategy.platform)
        chunk_tokens = _cpu_tokens(config) if strategy.platform == "cpu" else 4096
        shards_seen = 1 if isinstance(strategy, Pmap) else strategy.shards
        share_optimizer = isinstance(strategy, Pmap) and strategy.platform == "cpu" and strategy.shards > 1
        layout = row_layout(config.batch_rows, strategy.shards, most_rows)
        return cls(program_of(config), layout, chunk_tokens * shards_seen, share_optimizer)

    def _forward(self, variables: Any, batch: Batch, rng: Array | None) -> tuple[tuple[Array, Output], Any]:
        def run(model: Transformer) -> tuple[Array, Output]:
            return model.hidden(batch.target, batch.source, rng), model.output()

        wanted = auxiliary.COLLECTIONS + ["diagnostics"] * (self.config.train.log_layers and rng is not None)
        return Transformer(self.config.model).apply(variables, method=run, mutable=wanted)

    def _objective(self, hidden: Array, output: Output, labels: Array, weights: Array) -> Array:
        objective = registry.find("objective", self.config.train.objective)
        logits = output_logits(hidden, output) if "logits" in objective.inputs else None
        offered = {"logits": logits, "labels": labels, "hidden": hidden, "output": output, "weights": weights}
        loss = call_chosen("objective", self.config, {}, **offered, chunk_tokens=self.chunk_tokens)
        if jnp.shape(loss) == weights.shape:
            return jnp.sum(jnp.where(weights > 0, loss, 0) * weights)
        if jnp.shape(loss) or "weights" not in objective.inputs:
            raise UserError(
                f"The {objective} returns the shape {jnp.shape(loss)}.",
                "Return a loss for each token, [batch, length]. Padding is left out for you.",
            )
        return loss

    def loss_and_gradients(
        self, parameters: Parameters, seed: Array | int, step: Array | int, batch: Batch, total: Total
    ) -> tuple[Results, Parameters]:
        """The mean loss of the global batch's target tokens, with what was sown and their number, and its gradient."""

        def real(batch: Batch) -> dict[str, Array]:
            sides = {"encoder": batch.source, "decoder": batch.target}
            return {name: side.segments > 0 for name, side in sides.items() if side} | {"learnt": _learnt(batch)}

        tokens = total(jax.tree.map(jnp.sum, real(batch)))
        rngs = row_keys(seed, step, batch.rows.ravel()).reshape(*batch.rows.shape, 2)
        trained, split = Trained(self.config), functools.partial(to_variables, config=self.config.model)
        # With all trained, the layers are split once and not for each micro-batch.
        free, to_stored = jax.vjp(trained.part if trained.masks else split, trained.part(parameters))

        def loss(free: Any, micro: Batch, rng: Array) -> tuple[Array, tuple[Results, Results]]:
            weights = jax.tree.map(lambda mask, count: mask / jnp.maximum(count, 1), real(micro), tokens)
            variables = split(trained.put_into(parameters, free)) if trained.masks else free
            (hidden, output), collections = self._forward(variables, micro, rng)
            layers = diagnostics.collect(collections.pop("diagnostics", {}), weights, self.config.model)
            extras = auxiliary.collect(collections, weights)
            value = self._objective(hidden, output, jnp.maximum(micro.labels, 0), weights["learnt"])
            value += sum(extra for name, extra in extras.items() if name.startswith("losses/"))
            return value, ({"loss": value, **extras}, layers)

        def accumulate(sums: Any, inputs: tuple[Batch, Array]) -> tuple[Any, Any]:
            gradients, results = jax.grad(loss, has_aux=True)(free, *inputs)
            return jax.tree.map(jnp.add, sums, gradients), results

        gradients, (results, layers) = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, free), (batch, rngs))
        results, gradients = total((jax.tree.map(jnp.sum, results), to_stored(gradients)[0]))
        results |= diagnostics.combine(layers, total) | {"tokens": tokens["decoder"]}
        return results, trained.with_zeros(gradients, parameters)

    def train(self, state: TrainState, inputs: tuple[Batch, Array], total: Total) -> tuple[TrainState, Results]:
        """One update. Beside the batch come the hosts' votes to stop, so that all stop at the same step."""
        with at_precision(self.config.model.precision):
            return self._update(state, inputs, total)

    def _update(self, state: TrainState, inputs: tuple[Batch, Array], total: Total) -> tuple[TrainState, Results]:
        (batch, votes), step, recipe = inputs, state.step + 1, state.recipe
        rate = learning_rate(self.config, step, recipe)
        optimizer = make_optimizer(self.config, rate, recipe, self.share_optimizer)
        point = optimizer.gradient_point(state.optimizer, state.parameters)
        results, gradients = self.loss_and_gradients(point, recipe["seed"], step, batch, total)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.parameters)
        parameters: Any = optax.apply_updates(state.parameters, updates)
        results |= {"learning_rate": rate, "gradient_norm": optax.tree.norm(gradients), "votes": total(votes.sum())}
        if self.config.train.log_layers:
            results |= diagnostics.norms("gradient_norm", gradients, self.config.model)
            results |= diagnostics.norms("update_norm", updates, self.config.model)
        return TrainState(step, parameters, optimizer_state, recipe), results

    def evaluate(self, parameters: Parameters, batch: Batch, total: Total) -> tuple[None, tuple[Array, Array]]:
        """The summed negative log-likelihood, with no dropout, smoothing or sown loss, and the number of tokens."""
        variables = to_variables(parameters, self.config.model)

        def one(micro: Batch) -> Array:
            (hidden, output), _ = self._forward(variables, micro, None)
            scores = token_log_probabilities(hidden, output, jnp.maximum(micro.labels, 0), self.chunk_tokens)
            return -jnp.sum(scores, where=_learnt(micro))

        with at_precision("highest"):
            return None, total((jax.lax.map(one, batch).sum(), jnp.sum(_learnt(batch))))


class Programs(NamedTuple):
    """The compiled functions of a run."""

    begin: Callable[[Recipe, Parameters | None], TrainState]
    train: Callable[[TrainState, Any], tuple[TrainState, Results]]
    evaluate: Callable[[Parameters, Batch], Any]


@functools.lru_cache(maxsize=8)
def programs(steps: Steps, strategy: Strategy) -> Programs:
    """A process traces and compiles them once, however many runs it makes of one architecture."""
    # The state is made in its shards, so that no device ever holds more than its own.
    shardings = strategy.shardings(state_shapes(steps.config))
    begin = jax.jit(functools.partial(initial_state, steps.config), out_shardings=shardings)
    return Programs(begin, strategy.compile(steps.train, donate=True), strategy.compile(steps.evaluate))


registry.ON_REDEFINITION += [_state_shapes.cache_clear, programs.cache_clear]
