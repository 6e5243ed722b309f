"""A loan whose cost comes late, and shows in no observation."""

import gymnasium as gym
from gymnasium import spaces


class HiddenLoan(gym.Env):
    """Six steps, of which only the time is seen. On the first, borrowing pays 0.5, and either choice adds N(0, 1).

    On the last, a borrower loses 3 on a fair coin. So the loan is worse in both mean and risk.
    """

    horizon = 6
    observation_space = spaces.Discrete(horizon + 1)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.time, {}

    def step(self, action):
        reward = 0.0
        if self.time == 0:
            self.borrowed = bool(action)
            reward = 0.5 * self.borrowed + self.np_random.standard_normal()
        self.time += 1
        ended = self.time == self.horizon
        if ended and self.borrowed and self.np_random.random() < 0.5:
            reward -= 3
        return self.time, reward, ended, False, {}
