"""A retiree's choice between equity and bonds, and its best mean under a limit on ruin."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from benchmarks.problems.grids import normal_weights, quantities, quantity_space
from sb3_risk_envs import Dynamics
from sb3_risk_envs.dynamics import real_vector

FIRST_WEALTH, BOND_GROWTH, EQUITY_DRIFT, EQUITY_NOISE = 100.0, 1.015, 0.045, 0.17


@dataclass(frozen=True)
class Retirement(Dynamics):
    """Wealth starts at 100. Each of 30 years, take out `draw`, then split whatever is left between equity and bonds.

    Equity grows by exp(N(0.045, 0.17²)), bonds by 1.015, and a debt not at all. The last step pays the final wealth,
    and ruin is a negative one. The observation is the wealth and the time.

    :param n_shares: how many shares of equity from 0 to 1 there are to choose from, or `None` for any
    """

    draw: float
    n_shares: int | None = None
    horizon = 30

    @property
    def observation_space(self):
        return real_vector(2)

    @property
    def action_space(self):
        return quantity_space(0, 1, self.n_shares)

    def start(self, n_lanes, rng):
        return {"wealth": np.full(n_lanes, FIRST_WEALTH), "time": np.zeros(n_lanes)}

    def step(self, state, actions, rng):
        shares = quantities(actions, 0, 1, self.n_shares)
        state["wealth"] = self._next_wealth(state["wealth"], shares, rng.standard_normal(len(shares)))
        state["time"] += 1
        ended = state["time"] == self.horizon
        return ended * state["wealth"], ended

    def observe(self, state):
        return np.stack([state["wealth"], state["time"]], axis=1, dtype=np.float32)

    def best_mean(self, most_ruin, n_points=600, n_draws=61):
        """The least over prices p of the most of E[R] − p·(P(ruin) − most_ruin), by backward induction on a grid.

        Continuous shares are stood in for by 41, which lie closer together near 0.
        """
        shares = np.linspace(0, 1, self.n_shares) if self.n_shares else np.linspace(0, 1, 41) ** 2
        scores, prices = np.linspace(-4.5, 4.5, n_draws), np.geomspace(10, 1e5, 150)
        # The value jumps at the floor, the wealth that just lasts in bonds. The grid follows it and is finest there.
        floor, surplus = 0.0, 0.1 * np.sinh(np.linspace(-8, 13, n_points))
        values = surplus[:, None] - prices * (surplus[:, None] < 0)
        for _ in range(self.horizon):
            later, floor = floor + surplus, floor / BOND_GROWTH + self.draw
            wealth = self._next_wealth((floor + surplus)[:, None, None], shares[:, None], scores)
            expected = _expectation(later, wealth.reshape(-1, n_draws), normal_weights(scores)) @ values
            values = expected.reshape(n_points, len(shares), -1).max(1)
        return float(min(np.interp(FIRST_WEALTH, floor + surplus, value) for value in (values + prices * most_ruin).T))

    def _next_wealth(self, wealth, share, score):
        left = wealth - self.draw
        growth = share * np.exp(EQUITY_DRIFT + EQUITY_NOISE * score) + (1 - share) * BOND_GROWTH
        return np.where(left > 0, left * growth, left)


def _expectation(grid, points, weights):
    """The matrix that takes a function's values on `grid` to its weighted mean over each row of `points`."""
    position = np.interp(points, grid, np.arange(len(grid)))
    below = np.minimum(position.astype(int), len(grid) - 2)
    entries = np.hstack([weights * (below + 1 - position), weights * (position - below)])
    row_starts = entries.shape[1] * np.arange(len(points) + 1)
    columns = np.hstack([below, below + 1]).ravel()
    return sparse.csr_array((entries.ravel(), columns, row_starts), (len(points), len(grid))).toarray()
