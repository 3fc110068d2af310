"""Values that repeat over the layers. `test_variants.py` holds them against the reference."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.helpers import random_parameters, small_model
from transformer_jax.config import Config, UserError
from transformer_jax.model import Sequences, Transformer, init_parameters, to_variables
from transformer_jax.model.parameters import flatten, parameter_shapes
from transformer_jax.ops.dropout import row_keys


def test_a_pattern_has_one_spelling():
    model = Config().override({"model.window": "8/0/8/0", "model.qk_norm": "on/ off", "model.d_ff": [64, 64]}).model
    assert (model.window, model.qk_norm, model.d_ff) == ("8/0", "true/false", 64)
    assert [(model.layer(n).window, model.layer(n).qk_norm) for n in (2, 5)] == [(8, True), (0, False)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.d_model": "8/16"}, "takes no pattern"),
        ({"model.window": "8/"}, "whole number"),
        ({"model.window": "1/2/3/4/5/6/7"}, "7 values, and the model only 6 layers"),
        ({"model.num_heads": "8/7"}, "model.num_heads=7"),
        ({"model.norm": "rms/lair"}, "Did you mean layer"),
        ({"model.positions": "sinusoidal/none"}, "cannot vary by layer"),
        ({"model.block": "sequential/skips"}, "Begin the pattern with skips"),
    ],
)
def test_a_pattern_that_cannot_be_met_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        parameter_shapes(Config().override(changes).sized().model)


@pytest.mark.slow
def test_scanning_a_period_and_its_remainder_changes_neither_values_nor_gradients_nor_dropout():
    config = small_model(encoder_layers=0, decoder_layers=5, window="2/0", d_ff="8/24", positions="relative/rotary")
    target, rng = Sequences.from_lists([[2, 7, 8, 3, 9]]), row_keys(0, 1, np.arange(1))

    def run(config):
        def loss(parameters):
            return (Transformer(config).bind(to_variables(parameters, config)).hidden(target, None, rng) ** 3).mean()

        return jax.jit(jax.value_and_grad(loss))(random_parameters(config))

    scanned = run(dataclasses.replace(config, scan_layers=True, remat=True))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), run(config), scanned)


def test_a_scanned_period_gives_the_logits_of_unrolled_layers():
    def logits(scan_layers):
        config = small_model(encoder_layers=0, decoder_layers=5, window="2/0", d_ff="8/24", scan_layers=scan_layers)
        variables = to_variables(random_parameters(config), config)
        return jax.jit(Transformer(config).apply)(variables, Sequences.from_lists([[2, 7, 8, 3, 9]]))

    np.testing.assert_allclose(logits(True), logits(False), atol=1e-5)


@pytest.mark.slow
def test_a_pattern_leaves_the_layout_and_the_initial_weights_of_other_layers_alone():
    def fresh(**changes):
        return flatten(jax.jit(lambda: init_parameters(small_model(encoder_layers=0, decoder_layers=3, **changes)))())

    plain, name = fresh(), "decoder/layers/feed_forward/up/kernel"
    mixed = fresh(window="4/0/0", d_ff="24/24/8")
    np.testing.assert_array_equal(mixed[name], plain[name][:2])
    assert mixed[name.replace("layers", "layers_1")].shape == (1, 16, 8)
    assert parameter_shapes(small_model(window="4/0")) == parameter_shapes(small_model())


@pytest.mark.slow
@pytest.mark.parametrize("window", [0, "2/0"])
def test_what_early_layers_hand_on_reaches_late_ones_under_a_scan_too(window):
    changes = {"block": "skips", "window": window, "settings": {"dot_product.value_residual": True}}

    def gradients(**speed):
        config = small_model(encoder_layers=0, decoder_layers=5, **changes, **speed)

        def loss(parameters):
            return (
                Transformer(config).apply(to_variables(parameters, config), Sequences.from_lists([[2, 7, 8]])) ** 2
            ).mean()

        return jax.jit(jax.grad(loss))(random_parameters(config))

    scanned = gradients(scan_layers=True, remat=True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), gradients(), scanned)


@pytest.mark.parametrize("scan_layers", [False, True])
def test_the_value_residual_comes_from_the_first_layer_that_has_it(scan_layers):
    settings = {"dot_product.value_residual": "off/on"}
    config = small_model(encoder_layers=0, decoder_layers=4, scan_layers=scan_layers, settings=settings)
    parameters = random_parameters(config)
    parameters["decoder"]["layers_1"]["self_attention"]["with_first_values"]["share"]["bias"][:] = -100  # V = V₁.
    run = functools.partial(Transformer(config).apply, mutable="intermediates")
    sown = jax.jit(run)(to_variables(parameters, config), Sequences.from_lists([[2, 7, 8]]))[1]["intermediates"]
    if scan_layers:
        second, fourth = sown["decoder"]["layers"]["place_1"]["self_attention"]["values"][0]
    else:
        second, fourth = (sown["decoder"][f"layer_{n}"]["self_attention"]["values"][0] for n in (1, 3))
    assert abs(second).mean() > 0.1
    np.testing.assert_allclose(fourth, second, atol=1e-5)
