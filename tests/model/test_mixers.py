"""What recurrent mixers promise beyond `test_variants.py`, which holds each against the reference."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.helpers import random_parameters, small_model
from tests.parallel import gradients
from transformer_jax.config import Config, DataConfig, preset
from transformer_jax.decoding.drift import drift
from transformer_jax.model import Sequences, Transformer, to_variables
from transformer_jax.model.caches import can_cache, empty_cache
from transformer_jax.model.flops import flops_per_token

RECURRENT = ["gated_deltanet", "mamba2", "short_conv"]
TEXT = Sequences.from_lists(np.random.default_rng(0).integers(23, size=(2, 40)).tolist())


def language(**changes):
    """Its heads are wide enough to be computed in chunks."""
    return small_model(**{"encoder_layers": 0, "decoder_layers": 1, "norm_placement": "pre", "d_k": 16} | changes)


def loss_and_gradient(config, parameters):
    def loss(parameters):
        return (Transformer(config).apply(to_variables(parameters, config), TEXT) ** 2).mean()

    return jax.jit(jax.value_and_grad(loss))(parameters)


@pytest.mark.parametrize("attention", RECURRENT)
def test_the_cache_and_the_flops_of_a_token_do_not_grow_with_the_context(attention):
    config = language(attention=attention)
    short, long = (jax.eval_shape(lambda slots=slots: empty_cache(config, 2, slots).layers) for slots in (8, 800))
    assert can_cache(config) and short == long
    assert len({flops_per_token(Config(config, DataConfig(max_length=length))) for length in (32, 64)}) == 1


def test_the_flops_of_the_delta_rule_are_those_of_its_chunks():
    config = language(attention="gated_deltanet", feed_forward=False)
    projections = 16 * (2 * 64 + 3 * 16 + 2 * 4) + 16 * 23
    with_the_state, among_tokens, solving = 3 * 16 * 4, 16 * (2 * 16 + 4), 16 * 4 // 2
    expected = 6 * (projections + 4 * (with_the_state + among_tokens + solving))
    assert flops_per_token(Config(config, DataConfig(max_length=64))) == expected


@pytest.mark.slow
def test_a_hybrid_on_modern_begins_with_a_mixer_and_decodes_a_long_prompt_from_its_cache():
    changes = {"model.attention": "gated_deltanet/dot_product/dot_product", "data.vocab_size": 30}
    config = preset("modern").override(changes).sized().model
    assert drift(Transformer(config), to_variables(random_parameters(config), config), length=50).max() < 1e-3


@pytest.mark.slow
def test_scanning_and_rematerialising_change_nothing():
    config = language(attention="gated_deltanet/differential", block="canon", decoder_layers=4)
    parameters = random_parameters(config)
    scanned = loss_and_gradient(dataclasses.replace(config, scan_layers=True, remat=True), parameters)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), loss_and_gradient(config, parameters), scanned
    )


@pytest.mark.slow
def test_a_mesh_changes_neither_loss_nor_gradient():
    model = {"model.attention": "gated_deltanet/mamba2", "model.decoder_layers": 2, "model.d_k": 16}
    expected = gradients.loss_and_gradients(**model, parallel__cpu_devices=1)
    found = gradients.loss_and_gradients(
        **model | {"parallel.strategy": "mesh", "parallel.fsdp": 2, "parallel.tensor": 2}
    )
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=2e-5, rtol=1e-3, err_msg=name)


@pytest.mark.slow
def test_bfloat16_stays_finite_with_gates_at_0_and_1():
    settings = {"gated_deltanet.negative_eigenvalues": True}
    config = language(attention="gated_deltanet/mamba2", decoder_layers=2, dtype="bfloat16", settings=settings)
    parameters = random_parameters(config)
    delta, mamba = (parameters["decoder"][group]["self_attention"] for group in ("layers", "layers_1"))
    delta["beta"]["bias"][:] = -100, 100, -100, 100
    delta["decay"]["bias"][:] = mamba["decay"]["bias"][:] = -100, -100, 1e4, 1e4
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(loss_and_gradient(config, parameters)))
