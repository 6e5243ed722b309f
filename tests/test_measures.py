import doctest
import math

import numpy as np
import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from skfolio import measures as skfolio

from sb3_risk import measures as m
from sb3_risk.measures import base, tail

ROOT = m.Spectral(th.sqrt)
COHERENT = [m.Mean(), m.CVaR(0.3), m.MeanCVaR(0.3, 0.4), m.MeanGini(1), m.MeanSemideviation(1), ROOT]
MONETARY = [*COHERENT, m.Entropic(0.5), m.VaR(0.3)]
SMOOTH = [*COHERENT, m.MeanVariance(2), m.MeanStd(2), m.Entropic(0.5), m.Sharpe(), m.Std(), m.Variance()]
SAMPLE = np.random.default_rng(0).standard_t(4, 1000).round(1)

pairs = st.lists(st.tuples(st.integers(-20, 20), st.integers(-20, 20)), min_size=1, max_size=12).map(
    lambda rows: np.array(rows, float).T
)


def label(value):
    """Without memory addresses, which would differ between the test processes."""
    return type(value).__name__


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (m.Variance(), skfolio.variance(SAMPLE, biased=True)),
        (m.MeanStd(2), SAMPLE.mean() - 2 * skfolio.standard_deviation(SAMPLE, biased=True)),
        (m.MeanSemideviation(2), SAMPLE.mean() - 2 * skfolio.semi_deviation(SAMPLE, biased=True)),
        # skfolio's is the mean difference over distinct pairs.
        (m.GiniDeviation(), skfolio.gini_mean_difference(SAMPLE) / 2 * 999 / 1000),
        (m.CVaR(0.0325), -skfolio.cvar(SAMPLE, beta=1 - 0.0325)),
        (m.MeanCVaR(0.05, 0.25), 0.75 * SAMPLE.mean() - 0.25 * skfolio.cvar(SAMPLE, beta=0.95)),
        (m.VaR(0.05), np.quantile(SAMPLE, 0.05, method="inverted_cdf")),
        (m.Entropic(3), -special.logsumexp(-3 * SAMPLE, b=1 / 1000) / 3),
        (m.Sharpe(), 1 / stats.variation(SAMPLE)),
        (m.Spectral(lambda p: (p / 0.05).clamp(max=1)), -skfolio.cvar(SAMPLE, beta=0.95)),
        (m.CVaR(1), SAMPLE.mean()),
    ],
    ids=label,
)
def test_values_match_other_libraries(measure, expected):
    assert measure(SAMPLE) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("measure", MONETARY, ids=label)
@given(pairs)
def test_more_is_better_and_cash_adds(measure, pair):
    first, second = pair
    assert measure(np.maximum(first, second)) >= measure(first) - 1e-9
    assert measure(first + 7) == pytest.approx(measure(first) + 7)


@pytest.mark.parametrize("measure", COHERENT, ids=label)
@given(pairs)
def test_coherent_measures_scale_and_reward_diversifying(measure, pair):
    first, second = pair
    assert measure(3 * first) == pytest.approx(3 * measure(first), abs=1e-9)
    assert measure(first + second) >= measure(first) + measure(second) - 1e-9


@pytest.mark.parametrize("measure", SMOOTH, ids=label)
def test_influence_is_the_finite_difference_in_probability(measure):
    # Enough episodes for the leave-one-out factor to vanish, on few distinct returns.
    values, probabilities = np.array([-3.0, -1, 0, 2, 5]), np.array([0.1, 0.15, 0.3, 0.25, 0.2])
    returns = values.repeat((100_000 * probabilities).round().astype(int))
    influence = measure.influence(returns)[np.searchsorted(returns, values)]
    for index, direction in enumerate(1e-6 * (np.eye(5) - probabilities)):
        slope = (measure(values, probabilities + direction) - measure(values, probabilities - direction)) / 2e-6
        assert influence[index] - probabilities @ influence == pytest.approx(slope, rel=1e-3, abs=1e-3)


def test_var_influence_is_one_over_the_density():
    returns = stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000)
    influence = m.VaR(0.1).influence(returns)
    assert influence[-1] - influence[0] == pytest.approx(1 / stats.norm.pdf(stats.norm.ppf(0.1)), rel=0.07)


def test_a_tail_of_one_episode_still_has_a_gradient():
    influence = m.CVaR(0.25).influence([0.0, 1, 2, 3])
    assert influence[0] < influence[1] == influence[3]


def test_entropic_neither_overflows_nor_loses_small_aversions():
    assert m.Entropic(1e3)([-1e6, 1e6]) == pytest.approx(-1e6 + math.log(2) / 1e3, abs=1e-6)
    assert np.isfinite(m.Entropic(1e3).influence([-1e6, 1e6])).all()
    assert m.Entropic(1e-14)([1.0, 3.0]) == pytest.approx(2, abs=1e-9)


@pytest.mark.parametrize("measure", [*SMOOTH, m.VaR(0.1), m.GiniDeviation()], ids=label)
def test_a_certain_return_has_a_finite_influence(measure):
    assert np.isfinite(measure.influence([2.0] * 5)).all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: m.MeanVariance(-1), "risk_aversion"),
        (lambda: m.MeanGini(math.nan), "risk_aversion"),
        (lambda: m.CVaR(0), "alpha"),
        (lambda: m.CVaR(1.5), "alpha"),
        (lambda: m.Spectral(lambda p: 1 - p), "distortion"),
        (lambda: m.Mean()([]), "non-empty"),
        (lambda: m.Mean()([1, math.inf]), "finite"),
        (lambda: m.Mean()([1, 2], [1, -1]), "weights"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize("module", [base, tail])
def test_docstring_examples(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed
