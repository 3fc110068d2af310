import numpy as np
import pytest

from transformer_jax.ops.quantization import quantize, quantized_matmul


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("dtype", "most"), [("int8", 127), ("int16", 32767)])
def test_rounding_is_off_by_at_most_half_a_step_of_each_row(dtype, most):
    matrix = normal(4, 50) * np.float32([[1], [1e-6], [1e6], [0]])
    quantized = quantize(matrix, dtype)
    assert quantized.counts.dtype == dtype
    assert (abs(quantized.matrix() - matrix) <= 0.51 * abs(matrix).max(1, keepdims=True) / most).all()


@pytest.mark.parametrize(("tokens", "width"), [(1, 96), (1, 20), (1, 7), (3, 20)])
def test_a_rounded_product_is_that_with_the_rounded_matrix(tokens, width):
    x, quantized = normal(tokens, width), quantize(normal(11, width), "int8")
    np.testing.assert_allclose(quantized_matmul(x, quantized), x @ np.asarray(quantized.matrix()).T, atol=1e-5)


def test_a_token_that_is_not_finite_spoils_no_other():
    x = np.float32([[np.nan, 1], [np.inf, 1], [1, 1]])
    assert quantized_matmul(x, quantize(np.float32([[127, 1]]), "int8"))[2] == 128
