"""Trading a mean-reverting asset (Moghimi and Ku 2025), and its best CVaR on a grid."""

from dataclasses import dataclass

import numpy as np

from benchmarks.problems.grids import normal_weights, quantities, quantity_space
from sb3_risk_envs import Dynamics
from sb3_risk_envs.dynamics import real_vector

LARGEST_TRADE, TRADING_COST, HOLDING_COST = 2.0, 0.005, 0.5
PERSISTENCE, NOISE = np.exp(-0.2), 0.28709


@dataclass(frozen=True)
class Trading(Dynamics):
    """From price P = 1 and holding q = 0, a trade u pays −P·u − 0.005u². Then P′ = 1 + (P − 1)·e^−0.2 + N(0, 0.28709²).

    The last of ten steps also pays q·P′ − 0.5q². The observation is P, q, the time and the return so far.

    :param n_trades: how many trades from −2 to 2 there are to choose from, or `None` for any
    """

    n_trades: int | None = None
    horizon = 10

    @property
    def observation_space(self):
        return real_vector(4)

    @property
    def action_space(self):
        return quantity_space(-LARGEST_TRADE, LARGEST_TRADE, self.n_trades)

    def start(self, n_lanes, rng):
        return {"price": np.ones(n_lanes), **{name: np.zeros(n_lanes) for name in ("holding", "time", "total")}}

    def step(self, state, actions, rng):
        trades = quantities(actions, -LARGEST_TRADE, LARGEST_TRADE, self.n_trades)
        rewards = _proceeds(state["price"], trades)
        state["holding"] += trades
        state["price"] = _expected(state["price"]) + NOISE * rng.standard_normal(len(trades))
        state["time"] += 1
        ended = state["time"] == self.horizon
        rewards += ended * _liquidation(state["price"], state["holding"])
        state["total"] += rewards
        return rewards, ended

    def observe(self, state):
        return np.stack([state[name] for name in ("price", "holding", "time", "total")], axis=1, dtype=np.float32)

    def best_cvar(self, alpha, cash_step=0.02, largest_holding=10, largest_cash=20):
        """The most of b − E[(b − R)₊] / α, by backward induction over (price, holding, return so far − b).

        Continuous trades are stood in for by 41.
        """
        trades = np.linspace(-LARGEST_TRADE, LARGEST_TRADE, self.n_trades or 41)
        prices, cash = 1 + _centred(2.2, 0.1), _centred(largest_cash, cash_step)
        holdings = _centred(largest_holding, trades[1] - trades[0])
        moves = normal_weights((prices - _expected(prices)[:, None]) / NOISE)
        values = np.minimum(_liquidation(prices[:, None], holdings)[..., None] + cash, 0)
        for _ in range(self.horizon):
            after_trade = np.tensordot(moves, values, 1).astype(np.float32)
            for index, price in enumerate(prices):
                values[index] = _best_trade(after_trade[index], _proceeds(price, trades) / cash_step)
        return float((values[len(prices) // 2, len(holdings) // 2] / alpha - cash).max())


def _proceeds(price, trade):
    return -price * trade - TRADING_COST * trade**2


def _expected(price):
    return 1 + (price - 1) * PERSISTENCE


def _liquidation(price, holding):
    return holding * price - HOLDING_COST * holding**2


def _centred(reach, step):
    return step * np.arange(-round(reach / step), round(reach / step) + 1)


def _best_trade(values, cash_shifts):
    """The most of values[holding + trade, cash + its shift], with shifts in grid steps and trades centred on none."""
    n_holdings, n_cash = values.shape
    margin, reach = int(np.abs(cash_shifts).max()) + 2, len(cash_shifts) // 2
    # Beyond the grid, value is linear in cash, and holdings are forbidden.
    padded = np.pad(values, [(0, 0), (margin, margin)], "reflect", reflect_type="odd").clip(max=0)
    padded = np.pad(padded, [(reach, reach), (0, 0)], constant_values=-1e9)
    best = np.full_like(values, -np.inf)
    for trade, shift in enumerate(cash_shifts):
        whole, part = divmod(float(margin + shift), 1)
        window = padded[trade : trade + n_holdings, int(whole) : int(whole) + n_cash + 1]
        np.maximum(best, (1 - part) * window[:, :-1] + part * window[:, 1:], out=best)
    return best
