"""Two criticisms of variance as a measure of risk, after Luo et al. (2023)."""

import gymnasium as gym
from gymnasium import spaces

from sb3_risk import MVPI, GiniPG, MeanVarPG


class Choice(gym.Env):
    """The first action picks one of two plans. A plan lists reward sequences, one of which is drawn and paid out."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def __init__(self, *plans, scale=1.0):
        self.plans, self.scale = plans, scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rewards = []
        return 0, {}

    def step(self, action):
        self.rewards = self.rewards or list(self.np_random.choice(self.plans[action]))
        return 1, self.scale * self.rewards.pop(0), not self.rewards, False, {}


def plan_chosen_by(model):
    return int(model.predict(0, deterministic=True)[0])


def rescaling_moves_the_variance_optimum_only():
    """A sure 1, or 1 or 2 on a coin flip. The gamble's variance is 0.25 in dollars but 2,500 in cents."""
    return {
        (algorithm.__name__, unit): plan_chosen_by(
            algorithm("MlpPolicy", Choice([[1]], [[1], [2]], scale=scale), seed=0).learn(10_000)
        )
        for algorithm in (MeanVarPG, GiniPG)
        for unit, scale in [("dollars", 1), ("cents", 100)]
    }


def per_step_variance_punishes_a_certain_return():
    """1 then 1, or 0 then 4. Both totals are certain, but the larger comes in uneven steps."""
    env = Choice([[1, 1]], [[0, 4]])
    models = [MeanVarPG("MlpPolicy", env, seed=0), MVPI("MlpPolicy", env, n_steps=256, seed=0)]
    return {type(model).__name__: plan_chosen_by(model.learn(3000)) for model in models}


if __name__ == "__main__":
    for (name, unit), plan in rescaling_moves_the_variance_optimum_only().items():
        print(f"{name}, paid in {unit}, takes the {['sure thing', 'gamble'][plan]}")
    for name, plan in per_step_variance_punishes_a_certain_return().items():
        print(f"{name} takes a certain {[2, 4][plan]}")
