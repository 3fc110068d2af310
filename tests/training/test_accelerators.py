"""What can be shown of TPUs and GPUs without one."""

import json

import jax
import numpy as np
import pytest

from tests.helpers import finish, start
from transformer_jax.decoding import generation, pool, translation
from transformer_jax.decoding.sampling import Sampling
from transformer_jax.model import Sequences
from transformer_jax.model.caches import empty_cache
from transformer_jax.parallel.strategies import choose_strategy
from transformer_jax.training.step import Steps
from transformer_jax.training.topology import abstract_inputs

MESH = {"parallel.strategy": "mesh", "parallel.fsdp": 2, "parallel.tensor": 2}


def lowered(function, platform, *arguments):
    return function.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("platform", "changes"),
    [
        ("tpu", {}),
        ("cuda", {}),
        ("cuda", MESH),
        ("tpu", MESH | {"model.attention_kernel": "splash", "model.scan_layers": True}),
    ],
)
def test_the_train_step_lowers_and_donates_its_state(platform, changes, tiny):
    config = tiny.override(changes | {"model.dtype": "bfloat16"}).sized()
    strategy = choose_strategy(config, jax.devices())
    steps = Steps(config, Steps.fitted(config, strategy).layout, 4096)
    text = lowered(strategy.for_shapes(steps.train), platform, *abstract_inputs(steps, strategy))
    assert "dot_general" in text and ("jax.buffer_donor" in text or "tf.aliasing_output" in text)
    assert ("tpu_custom_call" in text) == ("model.attention_kernel" in changes)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_decode_steps_lower(platform, translator, language_model):
    runtime, rows = translator._runtime, Sequences.from_lists([[4, 5]], 16)
    model, weights, shape = runtime.model, runtime.weights(), pool.Shape(rows=1, beams=4, width=16)
    assert "dot_general" in lowered(pool.encode, platform, model, weights, rows)
    vacant = pool.resize.eval_shape(model.config, shape, None, np.array([-1]))
    arriving = pool.encode.eval_shape(model, weights, rows), np.zeros((1, 5), np.int32), 1, 2
    assert "dynamic_update_slice" in lowered(pool.admit, platform, shape, vacant, *arriving)
    rules = translation.Translator(runtime, runtime.config.decode).rules
    text = lowered(pool.proceed, platform, model, weights, vacant, rules, 0)
    assert "stablehlo.while" in text and "optimization_barrier" not in text  # That is the CPU's own.

    runtime = language_model._runtime
    arguments = runtime.weights(), empty_cache(runtime.model.config, 1, 32), rows, np.zeros((1, 4), np.uint32)
    assert "dot_general" in lowered(generation._next, platform, runtime.model, Sampling(1, 5, 0.9), (0,), *arguments)


def test_the_plan_of_gpt3_counts_its_parameters_without_allocating_them(cli):
    plan = json.loads(cli("plan", "--preset=gpt3-175b", "--json").out)
    assert round(plan["parameters"] / 1e9, 1) == 174.6 and plan["total_flops"] == pytest.approx(3.14e23, rel=0.04)
    assert plan["bytes_by_use"]["optimizer"] == pytest.approx(8 * plan["parameters"]) and plan["advice"]
    sharded = json.loads(
        cli("plan", "--preset=gpt3-175b", "--json", "--parallel.strategy=mesh", "--parallel.fsdp=256").out
    )
    assert sharded["bytes_by_use"]["parameters"] == pytest.approx(4 * plan["parameters"] / 256, rel=0.03)
    assert "63,082,496" in cli("plan", "--preset=base").out
    assert "not a TPU topology" in cli("plan", "--topology=big", status=2).err


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(("flags", "fits"), [(["--preset=demo"], True), (["--preset=gpt3-6.7b"], False)])
def test_the_tpu_compiler_says_whether_a_step_fits(flags, fits):
    """Run this with no network, as `.ci/run` does."""
    plan = json.loads(
        finish(start("plan", "--topology=v5e:2x2", "--json", *flags, env={"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}))[0]
    )
    assert plan["fits"] is fits and bool(plan["advice"]) is not fits
    assert (0 < plan["bytes_per_device"] < 16 << 30) is fits
