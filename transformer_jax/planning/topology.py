"""Compiles the real train step for a TPU slice, on a machine that has none."""

import functools
import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from transformer_jax.config import Config
from transformer_jax.data.rows import Batch
from transformer_jax.errors import UserError
from transformer_jax.model.inputs import Sequences
from transformer_jax.parallel.strategies import Strategy, choose_strategy
from transformer_jax.training.programs import fit_step
from transformer_jax.training.state import state_shapes
from transformer_jax.training.step import StepSetup, train_step

# With these libtpu asks no cloud metadata service what machine it is on.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


def slice_devices(topology: str) -> Sequence[Any]:
    """Stand-ins for the chips of a slice such as `v5e:4x4`."""
    remedy = "Write it as in v4:2x2x4, v5e:4x4, v5p:4x4x8 or v6e:2x4."
    if not re.fullmatch(r"v(4|5e|5p|6e):\d+(x\d+){1,2}", topology):
        raise UserError(f"{topology!r} is not a TPU topology.", remedy)
    if importlib.util.find_spec("libtpu") is None:
        raise UserError("--topology needs the TPU compiler, libtpu.", "Install the `tpu` extra.")
    for name, value in _OFFLINE.items():
        os.environ.setdefault(name, value)
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except (RuntimeError, ValueError) as error:
        raise UserError(f"libtpu does not know {topology}: {str(error).splitlines()[0]}", remedy) from None


def abstract_inputs(setup: StepSetup, strategy: Strategy) -> tuple[Any, Any]:
    """The shapes and shardings of what the train step takes."""

    def integers(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=strategy.batch_sharding)

    config, rows = setup.config, integers(*setup.layout.shape)
    tokens = integers(*rows.shape, config.data.max_length)
    sequences = Sequences(tokens, tokens, tokens)
    batch = Batch(sequences if config.model.has_encoder else None, sequences, tokens, rows)
    return strategy.placed(state_shapes(config)), (batch, integers(strategy.shards, 1, 1))


def compiled_memory(config: Config, devices: Sequence[Any]) -> tuple[bool, int | None]:
    """Whether the step fits, and the bytes that it needs on each chip by the compiler's account."""
    strategy = choose_strategy(config, devices)
    setup = fit_step(config, strategy)
    try:
        compiled = (
            strategy.for_shapes(functools.partial(train_step, setup)).lower(*abstract_inputs(setup, strategy)).compile()
        )
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"(?:Used |temporaries \(|size=)([\d.]+)([KMGT]?)", str(error))
        return False, used and int(float(used[1]) * _UNITS[used[2]])
    memory = compiled.memory_analysis()
    return True, memory.peak_memory_in_bytes
