"""Your own problem as a `Dynamics`: rules over arrays, so that many episodes are played at once."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_risk import RiskPPO, evaluate_risk
from sb3_risk.measures import CVaR
from sb3_risk_envs import ArrayEnv, Dynamics


@dataclass(frozen=True)
class Warehouse(Dynamics):
    """Each day, order crates at $2 and sell them at $5 to a random demand. What is left at the end is lost."""

    horizon: int = 10
    capacity: int = 8
    mean_demand: float = 3.0

    @property
    def observation_space(self):
        return spaces.Box(-np.inf, np.inf, (3,), np.float32)

    @property
    def action_space(self):
        return spaces.Discrete(self.capacity + 1)

    def start(self, n_lanes, rng):
        return {"day": np.zeros(n_lanes, int), "stock": np.zeros(n_lanes, int), "profit": np.zeros(n_lanes)}

    def step(self, state, actions, rng):
        stock = np.minimum(state["stock"] + actions, self.capacity)
        sold = np.minimum(stock, rng.poisson(self.mean_demand, size=len(actions)))
        rewards = 5.0 * sold - 2.0 * actions
        state["day"] += 1
        state["stock"] = stock - sold
        state["profit"] += rewards
        return rewards, state["day"] >= self.horizon

    def observe(self, state):
        return np.column_stack([state["day"], state["stock"], state["profit"]])

    def action_masks(self, state):
        """Optional: no order may overfill the warehouse."""
        return state["stock"][:, None] + np.arange(self.capacity + 1) <= self.capacity


def main(total_timesteps=1_000_000):
    model = RiskPPO("MlpPolicy", ArrayEnv(Warehouse()), risk=CVaR(0.1), seed=0)
    model.learn(total_timesteps, progress_bar=True)

    report = evaluate_risk(model, ArrayEnv(Warehouse()), seed=0)
    print(report.summary(alpha=0.1))
    return report


if __name__ == "__main__":
    main()
