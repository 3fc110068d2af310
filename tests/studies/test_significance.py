import numpy as np
import pytest
from scipy import stats

from transformer_jax.studies.analysis.significance import Sample, compare, holm, resamples, sample

SENTENCES, SEEDS = 100, 3
DRAWS = resamples(SENTENCES, 100)


def study(rng, effect, seed_share):
    """Three seeds of two systems. A run's score has a variance of 1, from its seed and from the test sentences."""
    difficulty = rng.normal(0, 10, SENTENCES)
    sentence_noise = ((1 - seed_share) * SENTENCES / 2) ** 0.5

    def system(mean):
        by_system, by_run = rng.normal(0, sentence_noise, SENTENCES), rng.normal(0, sentence_noise, (SEEDS, SENTENCES))
        scores = mean + rng.normal(0, seed_share**0.5, (SEEDS, 1)) + difficulty + by_system + by_run
        return sample(scores[..., None], lambda total: total[0] / SENTENCES, DRAWS)

    return compare(system(effect), system(0))


@pytest.mark.slow
@pytest.mark.parametrize("seed_share", [0.05, 0.5, 0.95])
def test_over_a_thousand_studies_false_claims_are_rare_and_a_large_effect_is_found(seed_share):
    rng = np.random.default_rng(0)
    assert np.mean([study(rng, 0, seed_share).p_value < 0.05 for _ in range(1000)]) <= 0.07
    assert np.mean([study(rng, 6, seed_share).p_value < 0.05 for _ in range(1000)]) >= 0.8


def test_without_sentence_noise_it_is_welchs_test():
    a, b = np.array([1.0, 2.5, 2.0]), np.array([4.0, 3.1, 6.0, 5.0])
    ours, welch = (
        compare(Sample(a, np.zeros(9), 50), Sample(b, np.zeros(9), 50)),
        stats.ttest_ind(a, b, equal_var=False),
    )
    assert [ours.p_value, ours.low, ours.high] == pytest.approx([welch.pvalue, *welch.confidence_interval()])
    assert ours.high - ours.estimate < ours.detectable(1) < ours.detectable(5)


def test_one_seed_gives_no_p_value_and_equal_runs_no_difference():
    one, three = Sample(np.ones(1), np.ones(9), 50), Sample(np.ones(3), np.ones(9), 50)
    assert compare(one, three).p_value is None and compare(three, three).p_value == 1


def test_holms_correction_keeps_the_order_and_stops_at_one():
    assert holm([0.6, 0.01, 0.7, 0.012]) == pytest.approx([1, 0.04, 1, 0.04]) and holm([]) == []
