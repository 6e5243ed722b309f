"""Small envs and shortcuts that several test files use."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_risk import MVP, MVPI, MVPITD3, R2PG, SCPG, TRVO, GiniPG, MeanVarPG, Reinforce, RiskPG, RiskPPO, TamarPG
from sb3_risk.measures import MeanVariance

EPISODIC = [Reinforce, RiskPG, MeanVarPG, TamarPG, SCPG, R2PG, GiniPG, MVP, RiskPPO]
PER_STEP = [MVPI, TRVO, MVPITD3]
every_episodic = pytest.mark.parametrize("algorithm", EPISODIC)
every_algorithm = pytest.mark.parametrize("algorithm", EPISODIC + PER_STEP)


def small(algorithm, env, policy="MlpPolicy", **kwargs):
    """A seeded model with small batches and a small network."""
    if algorithm is MVPITD3:
        settings = {"learning_starts": 20, "batch_size": 8, "buffer_size": 1000, "train_freq": 8}
    elif algorithm in PER_STEP:
        settings = {"n_steps": 32, "batch_size": 32}
    else:
        settings = {"n_episodes": 8} | ({"risk": MeanVariance(1)} if algorithm in (RiskPG, RiskPPO) else {})
    return algorithm(policy, env, **{"seed": 0, "policy_kwargs": {"net_arch": [8]}} | settings | kwargs)


def weights(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


class Scripted(gym.Env):
    """Pays `rewards` in turn, whatever the action, plus `noise` times a normal draw. It counts its steps."""

    def __init__(self, rewards=(1.0, 2.0, 3.0), noise=0.0, observation_space=None, action_space=None, truncate=False):
        self.rewards, self.noise, self.truncate, self.actions = rewards, noise, truncate, []
        self.observation_space = observation_space or spaces.Box(-1, 1, (2,))
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(action)
        reward = self.rewards[self.time] + self.noise * self.np_random.standard_normal()
        self.time += 1
        ended = self.time == len(self.rewards)
        return self.observation_space.sample(), reward, ended and not self.truncate, ended and self.truncate, {}


class Crashes(gym.Env):
    """One episode in five crashes on its first step, for −1. The rest last 20 steps and pay 1 in all."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 1 if self.np_random.random() < 0.2 else 20
        self.reward = -1.0 if self.left == 1 else 0.05
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), self.reward, self.left == 0, False, {}


class Masked(Scripted):
    """Only the action that matches the time's parity, or action 2, is allowed."""

    def __init__(self):
        super().__init__(noise=1, action_space=spaces.Discrete(3))

    def action_masks(self):
        return np.array([self.time % 2 == 0, self.time % 2 == 1, True])

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


class Batches(BaseCallback):
    """Keeps the returns and the lengths of each batch."""

    def __init__(self):
        super().__init__()
        self.returns, self.lengths = [], []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.returns.append(self.model.rollout_buffer.episode_returns)
        self.lengths.append(self.model.rollout_buffer.episode_lengths)
