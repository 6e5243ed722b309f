from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from sb3_risk import RiskPPO, evaluate_risk
from sb3_risk_envs import Allocation, ArrayEnv, backtest, plot_backtest
from tests.helpers import small

DATES = pd.bdate_range("2020-01-01", periods=100)
PRICES = pd.DataFrame(np.exp(np.random.default_rng(0).normal(0, 0.02, (100, 2)).cumsum(0)), DATES, ["A", "B"])


def test_costs_are_per_asset_and_on_drifted_weights():
    prices = pd.DataFrame({"A": [1, 2, 2], "B": [1, 1, 1.1]}, DATES[:3])
    market = Allocation(prices, cost={"b": 0.02, "A": 0.01}, period="all")
    table = backtest(market.equal_weights, market, "all", initial_wealth=100)
    after_first = 100 * (1 - 0.005 - 0.01) * 1.5
    # The weights have drifted to 2/3 and 1/3, so each trade is a sixth of wealth.
    second_cost = after_first * 0.03 / 6
    np.testing.assert_allclose(table["cost"], [1.5, second_cost])
    np.testing.assert_allclose(table["wealth"], [after_first, (after_first - second_cost) * 1.05])
    assert table["pnl"].sum() == pytest.approx(table["wealth"].iloc[-1] - 100)


@pytest.mark.parametrize("weights", [[1, 0], [0, 1], [0, 0], [0.25, 0.125]])
def test_any_weights_can_be_held(weights):
    market = Allocation(PRICES)
    table = backtest(partial(market.fixed_weights, weights=weights), market)
    np.testing.assert_array_equal(table.filter(like="weight_").iloc[-1], [*weights, 1 - sum(weights)])


def test_buy_and_hold_tracks_the_prices_and_trades_once():
    market = Allocation(PRICES, split=DATES[60], horizon=7)
    table = backtest(market.buy_and_hold, market)
    expected = 0.999 * (PRICES.iloc[61:] / PRICES.iloc[60]).mean(axis=1)
    np.testing.assert_allclose(table["wealth"], expected, rtol=1e-6)
    np.testing.assert_allclose(table["drawdown"], expected / expected.cummax().clip(lower=1) - 1, atol=1e-6)
    assert table.index.equals(DATES[61:])
    assert [axes.get_ylabel() for axes in plot_backtest(table).axes] == ["Wealth, after costs", "Drawdown"]


def test_later_prices_never_change_an_earlier_observation():
    def observations(prices):
        market, seen = Allocation(prices, horizon=10), []
        backtest(lambda observation: seen.append(observation) or market.equal_weights(observation), market, "all")
        return np.array(seen), market.observe(market.start_at(np.arange(99)))

    changed = PRICES.copy()
    changed.iloc[50:] *= [3, 0.5]
    for before, after in zip(observations(PRICES), observations(changed), strict=True):
        np.testing.assert_array_equal(before[:50], after[:50])
        assert (before[50] != after[50]).any()


@pytest.mark.parametrize("sampling", ["bootstrap", "window"])
@pytest.mark.parametrize(("period", "rows"), [("train", slice(60)), ("test", slice(60, None))])
def test_episodes_use_all_of_their_period_and_nothing_else(sampling, period, rows):
    env = gym.make(
        "Allocation-v0", prices=PRICES, split="2020-03-25", period=period, sampling=sampling, horizon=5, cost=0
    )
    env.reset(seed=0)
    seen = {round(env.step([1, 0, 0])[1], 12) for _ in range(1500) if env.reset() for _ in range(5)}
    assert seen == set(np.log(PRICES["A"].iloc[rows]).diff().dropna().round(12))


def test_a_model_trains_from_a_file_and_backtests(tmp_path):
    PRICES.to_csv(tmp_path / "prices.csv")
    env = gym.make("Allocation-v0", prices=tmp_path / "prices.csv", horizon=5)
    model = small(RiskPPO, env).learn(200)
    np.testing.assert_allclose(backtest(model, env).filter(like="weight_").sum(axis=1), 1)
    market = Allocation(PRICES, period="test")
    assert evaluate_risk(market.equal_weights, ArrayEnv(market), 500).returns.std() > 0


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"cost": {"A": 0.1}}, "no entry for.*B"),
        ({"cost": [0.1]}, "1 entries"),
        ({"cost": -0.1}, "cost"),
        ({"split": "2031-01-01"}, "outside"),
        ({"split": "01/02/2020"}, "year first"),
        ({"sampling": "window", "horizon": 79}, "too few"),
        ({"prices": PRICES.mask(PRICES > 1.01)}, "column . *: the price is nan"),
        ({"prices": PRICES.reset_index()}, "make it the index"),
        ({"prices": pd.concat([PRICES, PRICES])}, "duplicate"),
    ],
)
def test_bad_input_is_named(kwargs, cause):
    with pytest.raises(ValueError, match=cause):
        Allocation(**{"prices": PRICES} | kwargs)
