import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import random_parameters, small_model
from transformer_jax import ops
from transformer_jax.model import Sequences, Transformer, to_variables
from transformer_jax.model.kernels import kernel_obstacle
from transformer_jax.ops import kernels


def packed(*rows):
    segments = np.array([np.pad(np.repeat(np.arange(len(row)) + 1, row), (0, 128 - sum(row))) for row in rows])
    positions = np.array([np.pad(np.concatenate([np.arange(n) for n in row]), (0, 128 - sum(row))) for row in rows])
    return Sequences((positions * 7 + segments) % 23, segments, positions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "changes"),
    [("splash", {}), ("splash", {"window": 5, "num_kv_heads": 1, "encoder_layers": 0}), ("cudnn", {})],
)
def test_a_kernel_gives_xlas_values_and_gradients_on_packed_rows(kernel, changes):
    """Splash runs in Pallas's interpreter. Off a GPU, the cuDNN path checks the layout and the mask alone."""
    source, target = packed([100, 28], [5, 9, 30]), packed([60, 11], [20, 8, 100])  # A full source by a padded target.

    def run(kernel):
        config = small_model(attention_kernel=kernel, decoder_layers=1, num_heads=2, **changes)

        def loss(parameters):
            logits = Transformer(config).apply(
                to_variables(parameters, config), target, source if config.has_encoder else None
            )
            logits = jnp.where(target.segments[..., None] > 0, logits, 0)
            return jnp.sin(logits).mean(), logits

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(random_parameters(config))

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-5, equal_nan=False), run(kernel), run("xla"))


def test_cudnn_is_given_even_lengths(monkeypatch):
    given, call = [], jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda q, k, v, **x: given.append(x["mask"].shape) or call(q, k, v, **x)
    )
    query, key = (np.random.default_rng(0).normal(size=(1, 2, n, 4)).astype(np.float32) for n in (5, 7))
    mask = np.ones((1, 1, 5, 7), bool)
    found = kernels.cudnn_attention(query / 2, key, key, mask)
    np.testing.assert_allclose(found, ops.dot_product_attention(query, key, key, mask), atol=1e-5)
    assert given == [(1, 1, 6, 8)]


@pytest.mark.slow
def test_splash_attention_in_larger_blocks_is_xlas():
    query, segments = (
        np.random.default_rng(0).normal(size=(1, 1, 700, 4)).astype(np.float32),
        np.ones((1, 700), np.int32),
    )
    found = jax.jit(lambda x: kernels.splash_attention(x / 2, x, x, segments, None, True, 0))(query)
    np.testing.assert_allclose(
        found, ops.dot_product_attention(query, query, query, np.tri(700, dtype=bool)), atol=1e-5
    )
    assert [kernels.block_size(length) for length in (768, 384, 2048)] == [256, 128, 512]


def test_a_variant_that_a_kernel_cannot_express_is_named():
    assert kernel_obstacle(small_model(attention_kernel="splash"), "tpu") is None
    assert "alibi" in kernel_obstacle(small_model(attention_kernel="splash", positions="alibi"), "tpu")
    assert "sink" in kernel_obstacle(
        small_model(attention_kernel="splash", settings={"dot_product.sinks": True}), "tpu"
    )
    assert "TPU" in kernel_obstacle(small_model(attention_kernel="splash"), "cpu")
    assert "bfloat16" in kernel_obstacle(small_model(attention_kernel="cudnn"), "gpu")
