"""Multi-period mean-variance investment (Li and Ng 2000), and its optimum with and without bounds."""

import numpy as np
from gymnasium import spaces
from scipy import optimize

from benchmarks.problems.grids import normal_weights
from sb3_risk_envs import Dynamics
from sb3_risk_envs.dynamics import real_vector

RISKLESS_GROWTH, BOUNDS = 1.04, (-10, 40)
MEANS = np.array([0.122, 0.206, 0.188])
COVARIANCE = np.array([[0.0146, 0.0187, 0.0145], [0.0187, 0.0854, 0.0104], [0.0145, 0.0104, 0.0289]])
ROOT = np.linalg.cholesky(COVARIANCE)


class LiNg(Dynamics):
    """Wealth x starts at 1. For four steps, x′ = 1.04x + P·u, for amounts u in [−10, 40]³ and Gaussian P.

    The reward is x′ − x, and the observation is the wealth and the time.
    """

    horizon = 4

    @property
    def observation_space(self):
        return real_vector(2)

    @property
    def action_space(self):
        return spaces.Box(*BOUNDS, (len(MEANS),), np.float32)

    def start(self, n_lanes, rng):
        return {"wealth": np.ones(n_lanes), "time": np.zeros(n_lanes)}

    def step(self, state, actions, rng):
        excess = MEANS + rng.standard_normal(actions.shape) @ ROOT.T
        gains = (RISKLESS_GROWTH - 1) * state["wealth"] + (excess * actions).sum(1)
        state["wealth"] += gains
        state["time"] += 1
        return gains, state["time"] == self.horizon

    def observe(self, state):
        return np.stack([state["wealth"], state["time"]], axis=1, dtype=np.float32)

    def unbounded_optimum(self, risk_aversion):
        """The paper's closed form for the most of E[R] − λ·Var[R], which holds if the amounts have no bounds."""
        leverage = (1 + MEANS @ np.linalg.solve(COVARIANCE, MEANS)) ** self.horizon
        return RISKLESS_GROWTH**self.horizon - 1 + (leverage - 1) / (4 * risk_aversion)

    def optimum(self, risk_aversion, n_points=1000, bounds=BOUNDS):
        """The most of E[R − λ(R − b)²] over b and over policies, by backward induction on a grid of wealth.

        The value is concave in wealth, so only the amounts of least variance for their mean need be tried.
        """
        means = np.sinh(np.linspace(*np.arcsinh(MEANS.sum() * np.array(bounds)), n_points // 4))
        scores = np.linspace(-6, 6, 17)
        gains = means[:, None] + np.outer([_least_std(mean, bounds) for mean in means], scores)

        def loss(target):
            wealth = target + np.sinh(np.linspace(-6, 6, n_points))
            values = wealth - 1 - risk_aversion * (wealth - 1 - target) ** 2
            for _ in range(self.horizon):
                outcomes = np.interp(RISKLESS_GROWTH * wealth[:, None, None] + gains, wealth, values)
                values = (outcomes @ normal_weights(scores)).max(1)
            return -np.interp(1, wealth, values)

        targets = (0, 3 * self.unbounded_optimum(risk_aversion))
        return -optimize.minimize_scalar(loss, bounds=targets, options={"xatol": 0.01}).fun


def _least_std(mean, bounds):
    found = optimize.minimize(
        lambda amounts: amounts @ COVARIANCE @ amounts,
        np.full(len(MEANS), mean / MEANS.sum()),
        bounds=[bounds] * len(MEANS),
        constraints={"type": "eq", "fun": lambda amounts: amounts @ MEANS - mean},
        tol=1e-10,
    )
    return np.sqrt(found.fun)
