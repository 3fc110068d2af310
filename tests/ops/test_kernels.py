import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import random_parameters, small_model
from transformer_jax.model import Sequences, Transformer, to_variables
from transformer_jax.model.fusing import kernel_obstacle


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


def test_a_variant_that_a_kernel_cannot_express_is_named():
    assert kernel_obstacle(small_model(attention_kernel="splash"), "tpu") is None
    assert "alibi" in kernel_obstacle(small_model(attention_kernel="splash", positions="alibi"), "tpu")
    assert "TPU" in kernel_obstacle(small_model(attention_kernel="splash"), "cpu")
    assert "bfloat16" in kernel_obstacle(small_model(attention_kernel="cudnn"), "gpu")
