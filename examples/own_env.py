"""Your own `gym.Env`, wrapped so that the policy can see how the episode has gone so far."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_risk import ObserveProgress, RiskPPO, evaluate_risk
from sb3_risk.measures import CVaR


class Bakery(gym.Env):
    """Bake up to 200 loaves on each of five days, at $1 each. They sell for $3, and demand depends on the weather."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Box(0, 200, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.sunny = 0, self.np_random.integers(2)
        return self.sunny, {}

    def step(self, action):
        demand = self.np_random.gamma(4, 25 if self.sunny else 10)
        profit = 3 * np.minimum(action[0], demand) - action[0]
        self.day, self.sunny = self.day + 1, self.np_random.integers(2)
        return self.sunny, float(profit), self.day == 5, False, {}


def main(total_timesteps=300_000):
    model = RiskPPO("MlpPolicy", ObserveProgress(Bakery()), risk=CVaR(0.1), seed=0)
    model.learn(total_timesteps, progress_bar=True)

    report = evaluate_risk(model, ObserveProgress(Bakery()), n_episodes=2000, seed=0)
    print(report.summary(alpha=0.1))
    return report


if __name__ == "__main__":
    main()
