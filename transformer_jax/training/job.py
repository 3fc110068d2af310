"""One call of `train`: from a config and a folder to a running loop."""

import contextlib
import dataclasses
import logging
import tempfile
from typing import Any

import jax
import numpy as np
from etils import epath

from transformer_jax.config import Config
from transformer_jax.data.batches import Cursor
from transformer_jax.data.corpus import Corpus, find_corpus
from transformer_jax.data.rows import rows_of
from transformer_jax.data.summary import log_summary
from transformer_jax.data.token_cache import open_cache
from transformer_jax.files import to_path
from transformer_jax.model.parameters import Parameters, count_parameters
from transformer_jax.parallel import devices
from transformer_jax.parallel.hosts import on_leader
from transformer_jax.parallel.strategies import Strategy, choose_strategy
from transformer_jax.storage.checkpoints import Record, Saver
from transformer_jax.storage.description import Description, read_description, start_id
from transformer_jax.storage.loading import load_bundle
from transformer_jax.storage.lock import Busy
from transformer_jax.training import workdir
from transformer_jax.training.fine_tuning import adopted_settings, with_adopted
from transformer_jax.training.loop import Loop
from transformer_jax.training.step import Steps, TrainState, initial_state
from transformer_jax.training.stopping import stop_requests
from transformer_jax.training.validation import Validation

logger = logging.getLogger(__name__)


def _fresh_state(config: Config, strategy: Strategy, parameters: Parameters | None) -> TrainState:
    """Made in its shards, so that no device ever holds more than its own."""
    shardings = strategy.shardings(jax.eval_shape(lambda: initial_state(config)))
    if parameters is not None:
        parameters = jax.tree.map(_placed, parameters, shardings.parameters)
    return jax.jit(lambda given: initial_state(config, given), out_shardings=shardings)(parameters)


def _placed(array: np.ndarray, sharding: Any) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _restored_state(config: Config, strategy: Strategy, saver: Saver) -> tuple[Record, TrainState]:
    like = strategy.placed(jax.eval_shape(lambda: initial_state(config)))
    record, items = saver.resume({"parameters": like.parameters, "optimizer": like.optimizer})
    return record, TrainState(_placed(np.array(record.step, np.int32), like.step.sharding), **items)


def _keep_choices(saved: Description, config: Config, folder: epath.Path) -> None:
    """A finished run may still be told how to decode, and which checkpoints it stands for."""
    choices = {n: value for n, value in config.flat().items() if n.startswith("decode.") or n == "train.average_last"}
    if (chosen := saved.config.override(choices)) != saved.config:
        dataclasses.replace(saved, config=chosen).write(folder)


def run_training(config: Config, folder: epath.Path) -> None:
    all_devices = devices.start(config.parallel)
    workdir.require_same_job(config)
    saved = workdir.saved_run(folder)
    start, adopted, resumed = None, {}, saved and workdir.resumed(config, saved, folder)
    if resumed:
        config = resumed.config
    elif config.train.init_from:
        start = load_bundle(config.train.init_from)
        adopted = adopted_settings(config, start)
        config = with_adopted(config, adopted)
        logger.info(
            f"Fine-tuning with {config.train.optimizer} at a peak rate of {config.train.learning_rate or 'the paper'}."
        )
    strategy = choose_strategy(config, all_devices)

    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        found: list[Corpus] = []  # Only the leader reads text.
        on_leader(lambda: found.append(find_corpus(config, scratch)))
        stack.enter_context(workdir.claimed(folder))
        saver = Saver(folder, config.train)
        if not saved and on_leader(saver.steps):  # Another trainer came and went while the corpus was being found.
            raise Busy(folder)
        if saved and resumed:
            on_leader(lambda: workdir.require_same_corpus(resumed, found[0], folder))
            record, state = _restored_state(config, strategy, saver)
            if record.step >= config.train.steps:
                on_leader(lambda: _keep_choices(saved, config, folder))
                logger.info(f"{folder} is finished, at step {record.step}. A higher --train.steps extends it.")
                return
            logger.info(f"Resuming from step {record.step}.")

        def prepare() -> tuple[str, list[tuple[str, str]]]:
            saver.clear_leftovers()
            return workdir.prepare_data(
                resumed or workdir.begun(config, found[0], folder, start, adopted), found[0], folder
            )

        tokens, dev_pairs = on_leader(prepare)
        stop = stack.enter_context(stop_requests())
        run, splits = read_description(folder), open_cache(to_path(tokens))
        config = run.config
        log_summary(splits, config.data.max_length)
        logger.info(
            f"{count_parameters(config.model):,} parameters, on {len(all_devices)} {strategy.platform} devices."
        )
        if not resumed:
            record, state = (
                Record(0, list(Cursor()), 0.0, False),
                _fresh_state(config, strategy, start and start.parameters),
            )

        rows = {
            name: rows_of(split, config.data.max_length, start_id(config, run.tokenizer))
            for name, split in splits.items()
        }
        steps = Steps.fitted(config, strategy)
        validation = Validation(steps, strategy, run.tokenizer, rows["dev"], dev_pairs) if "dev" in rows else None
        Loop(folder, steps, strategy, rows["train"], validation, saver, stop).run(strategy.from_global(state), record)
