import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from transformer_jax.ops.dropout import dropout, fold, row_keys

ROWS, ELEMENTS = 64, 4096


def dropped(rate=0.3, seed=0, step=1, layer=0, site=0, rows=range(ROWS)):
    keys = fold(fold(row_keys(seed, step, jnp.array(rows)), layer), site)
    return np.asarray(dropout(jnp.ones((len(rows), ELEMENTS // 128, 128)), rate, keys)).reshape(len(rows), -1)


def assert_unrelated(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4.5 / a.size**0.5


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.3, 0.9])
def test_the_rate_is_right_and_the_mean_is_kept(rate):
    values = dropped(rate)
    assert stats.binomtest(int((values == 0).sum()), values.size, rate).pvalue > 1e-3
    np.testing.assert_allclose(np.unique(values), [0, 1 / (1 - rate)], rtol=1e-6)


@pytest.mark.parametrize("axis", ["seed", "step", "layer", "site"])
def test_masks_are_independent_across(axis):
    for a, b in itertools.combinations([dropped(**{axis: value}) for value in range(4)], 2):
        assert_unrelated(a, b)


def test_masks_are_independent_across_elements_and_rows():
    values = dropped()
    for lag in [1, 2, 3, 4, 8, 16, 127, 128, 256, 1024]:
        assert_unrelated(values[:, lag:], values[:, :-lag])
    correlations = np.corrcoef(values)[np.triu_indices(ROWS, 1)] * ELEMENTS**0.5
    assert stats.kstest(correlations, "norm").pvalue > 1e-3
    patterns = np.packbits(dropped(0.5) > 0)  # Runs of eight, all equally likely.
    assert stats.chisquare(np.bincount(patterns, minlength=256)).pvalue > 1e-3


def test_a_rows_mask_does_not_depend_on_the_rows_beside_it():
    np.testing.assert_array_equal(dropped(rows=[9, 5]), dropped()[[9, 5]])


def test_the_gradient_has_the_same_mask():
    keys, x = row_keys(0, 1, jnp.arange(2)), jnp.ones((2, 50))
    np.testing.assert_array_equal(jax.grad(lambda x: dropout(x, 0.5, keys).sum())(x), dropout(x, 0.5, keys))
