import json
import re

import numpy as np
import pytest
import torch as th
from scipy import stats

import sb3_risk
from sb3_risk import Limit, RiskReport
from sb3_risk.measures import CVaR, Entropic, Mean, MeanCVaR, RiskMeasure, Sharpe, Spectral, Std, VaR, Variance

NORMAL = np.random.default_rng(0).standard_normal(2000)


class OwnCVaR(RiskMeasure):
    """The mean of the worst 1%, which declares nothing about its tail."""

    def evaluate(self, returns, weights):
        return weights.cumsum(0).clamp(max=0.01).diff(prepend=th.zeros(1)) @ returns / 0.01


def losses(count, size=1000.0, n_episodes=10_000):
    return np.r_[np.zeros(n_episodes - count), np.full(count, -size)]


@pytest.mark.parametrize("size", [1e3, 1e9])
@pytest.mark.parametrize(
    "limit",
    [
        Limit(CVaR(0.01), at_least=-1),
        Limit(OwnCVaR(), at_least=-1),
        Limit(Variance(), at_most=1),
        Limit(Std(), at_most=9),
        Limit(Mean(), at_least=-0.05),
        Limit(Entropic(1), at_least=-1),
    ],
    ids=str,
)
def test_a_rare_loss_does_not_excuse_itself(limit, size):
    assert not limit.is_met(losses(1, size))
    assert limit.judge(losses(1, size)).status == "missed"
    assert limit.judge(losses(1, size) + 0.01 * np.tile(NORMAL, 5)).status == "missed"


@pytest.mark.parametrize("bound", [-1, -15, -25, -45, -100])
def test_more_losses_never_improve_the_verdict(bound):
    statuses = [Limit(CVaR(0.01), at_least=bound).judge(losses(count)).status for count in range(25)]
    assert statuses == sorted(statuses, key=["met", "undecided", "missed"].index)
    assert (statuses[0], statuses[-1]) == ("met", "missed")


@pytest.mark.parametrize("size", [1, 1e6])
def test_a_quantile_is_judged_by_a_count_of_losses(size):
    limit = Limit(VaR(0.05), at_least=0)
    statuses = [limit.judge(losses(count, size, 1000)).status for count in (30, 49, 51, 55, 70)]
    assert statuses == ["met", "undecided", "undecided", "undecided", "missed"]


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e6, 1), (-1e9, 1), (0, 1e-9), (5e9, 1e6)])
@pytest.mark.parametrize(
    ("margin", "status"), [(0.4, "met"), (0.02, "undecided"), (-0.02, "undecided"), (-0.2, "missed")]
)
def test_the_verdict_is_free_of_offsets_and_units(offset, unit, margin, status):
    returns = offset + unit * NORMAL
    tail = Limit(CVaR(0.1), at_least=offset + unit * (np.sort(NORMAL)[:200].mean() - margin))
    spread = Limit(Std(), at_most=unit * (NORMAL.std() + margin))
    assert tail.is_met(returns) == spread.is_met(returns) == (status == "met")
    assert tail.judge(returns).status == spread.judge(returns).status == status


def test_a_policy_on_the_bound_is_seldom_given_a_verdict():
    limit = Limit(CVaR(0.05), at_least=-stats.norm.pdf(stats.norm.ppf(0.05)) / 0.05)
    statuses = [limit.judge(sample).status for sample in np.random.default_rng(0).standard_normal((200, 1000))]
    assert statuses.count("met") <= 8
    assert statuses.count("missed") <= 16


@pytest.mark.parametrize("cash", [0.0, 0.1, -7.3, 1e9 + 0.1])
@pytest.mark.parametrize("measure", [Mean(), CVaR(0.03), VaR(0.05), MeanCVaR(0.07, 0.3), OwnCVaR()], ids=str)
def test_a_constant_return_meets_a_limit_on_its_bound(measure, cash):
    returns = np.full(1000, cash)
    verdict = Limit(measure, at_least=cash).judge(returns)
    assert verdict.status == Limit(Std(), at_most=0).judge(returns).status == "met"
    # The rule of three.
    assert "up to 0.3% of episodes" in str(verdict)
    assert Limit(measure, at_least=cash + 0.001).judge(returns).status == "missed"


@pytest.mark.parametrize("n_episodes", [0, 1, 2, 29, 400])
@pytest.mark.parametrize(
    "measure", [CVaR(0.01), VaR(0.01), OwnCVaR(), Spectral(lambda p: (100 * p).clamp(max=1))], ids=type
)
def test_a_sample_that_cannot_show_the_tail_is_undecided(measure, n_episodes):
    for returns in (np.zeros(n_episodes), NORMAL[:n_episodes]):
        verdict = Limit(measure, at_least=-100).judge(returns)
        assert (verdict.status, verdict.low, verdict.n_episodes) == ("undecided", None, n_episodes)
        assert "at least 1,000 episodes" in str(verdict)


def test_a_plain_miss_needs_no_full_tail():
    assert Limit(CVaR(0.001), at_least=0).judge(NORMAL[:100] - 50).status == "missed"


@pytest.mark.parametrize("returns", [[], [1.0], np.ones(100), -np.ones(100), NORMAL], ids=len)
@pytest.mark.parametrize("measure", [Mean(), Sharpe(), VaR(0.1)], ids=str)
def test_a_verdict_survives_strict_json(measure, returns):
    verdict = Limit(measure, at_least=0).judge(returns)
    text = json.dumps({name: value for name, value in vars(verdict).items() if name != "limit"}, allow_nan=False)
    assert sb3_risk.Verdict(verdict.limit, **json.loads(text)) == verdict
    assert f"is {verdict.status}:" in str(verdict)


def test_an_undecided_verdict_says_what_would_decide_it():
    verdict = Limit(Mean(), at_least=NORMAL.mean() - 0.01).judge(NORMAL)
    assert (verdict.low, verdict.high) == RiskReport(NORMAL).interval(Mean())
    advised = int(re.search(r"about ([\d,]+) episodes", str(verdict))[1].replace(",", ""))
    assert advised == pytest.approx((1.96 / 0.01) ** 2, rel=0.2)


def test_limits_and_verdicts_print_distinct_figures():
    limit = Limit(Mean(), at_least=1_000_050.5)
    assert str(limit) == "Mean() >= 1000050.5"
    assert len(set(re.findall(r"10000\d\d[.\d]*\d", str(limit.judge(1_000_050 + NORMAL))))) == 4
