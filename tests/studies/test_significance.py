import numpy as np
import pytest
from scipy import stats

from transformer_jax.studies.analysis.significance import Sample, compare, holm, resamples

SENTENCES, SEEDS = 100, 3
DRAWS = resamples(SENTENCES, 100)


def study(rng, effect, seed_share):
    """Three seeds of two systems. A run's score has a variance of 1, from its seed and from the test sentences."""
    difficulty = rng.normal(0, 10, SENTENCES)
    sentence_noise = ((1 - seed_share) * SENTENCES / 2) ** 0.5

    def system(mean):
        by_system, by_run = rng.normal(0, sentence_noise, SENTENCES), rng.normal(0, sentence_noise, (SEEDS, SENTENCES))
        scores = mean + rng.normal(0, seed_share**0.5, (SEEDS, 1)) + difficulty + by_system + by_run
        return Sample(scores.mean(1), scores @ DRAWS.T / SENTENCES, SENTENCES)

    found = compare(system(effect), system(0))
    return found.p_value(found.beyond_zero)


@pytest.mark.slow
@pytest.mark.parametrize("seed_share", [0.05, 0.5, 0.95])
def test_over_a_thousand_studies_false_claims_are_rare_and_a_large_effect_is_found(seed_share):
    rng = np.random.default_rng(0)
    assert np.mean([study(rng, 0, seed_share) < 0.05 for _ in range(1000)]) <= 0.07
    assert np.mean([study(rng, 6, seed_share) < 0.05 for _ in range(1000)]) >= 0.8


def without_sentence_noise(*scores):
    return Sample(np.array(scores), np.repeat(np.array(scores)[:, None], 9, 1), 50)


@pytest.mark.parametrize("paired", [False, True])
def test_without_sentence_noise_it_is_welchs_or_the_paired_test(paired):
    a, b = (1.0, 2.5, 2.0, 2.2), (4.0, 3.1, 6.0, 5.0)
    ours = compare(without_sentence_noise(*a), without_sentence_noise(*b), paired)
    theirs = stats.ttest_rel(a, b) if paired else stats.ttest_ind(a, b, equal_var=False)
    assert [ours.p_value(ours.beyond_zero), *ours.interval()] == pytest.approx(
        [theirs.pvalue, *theirs.confidence_interval()]
    )
    assert ours.interval()[1] - ours.estimate < ours.detectable(0.05) < ours.detectable(0.01)


def test_an_allowance_counts_against_a_finding_on_one_side_only():
    plain = compare(without_sentence_noise(1.0, 1.1, 1.2), without_sentence_noise(2.0, 2.1, 2.2))
    assert plain._replace(below=5).beyond_zero == pytest.approx(1) and plain._replace(
        above=0.4
    ).beyond_zero == pytest.approx(0.6)
    assert plain._replace(below=0.4).within(2) == pytest.approx(0.6)
    assert plain._replace(above=0.4).interval() == pytest.approx(np.add(plain.interval(), [0, 0.4]))


def test_one_seed_gives_no_interval_and_equal_runs_no_difference():
    one, three = without_sentence_noise(1.0), without_sentence_noise(1.0, 1.0, 1.0)
    assert compare(one, three).interval() == (None, None) and compare(three, three).p_value(0) == 1


def test_holms_correction_keeps_the_order_and_stops_at_one():
    assert holm([0.6, 0.01, 0.7, 0.012]) == pytest.approx([1, 0.04, 1, 0.04]) and holm([]) == []
