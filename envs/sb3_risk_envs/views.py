"""Gymnasium's single and vector interfaces over a `Dynamics`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sb3_risk_envs.checks import check_count
from sb3_risk_envs.dynamics import Dynamics, checked_actions, put, take


class ArrayEnv(gym.Env):
    """One lane of `dynamics` as a `gym.Env`."""

    def __init__(self, dynamics: Dynamics) -> None:
        self.dynamics = dynamics
        self.observation_space = dynamics.observation_space
        self.action_space = dynamics.action_space
        self._running = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.dynamics.start(1, self.np_random)
        self._running = True
        return self.dynamics.observe(self.state)[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self._running:
            raise gym.error.ResetNeeded("No episode is in progress: call reset() first")
        rewards, ended = self.dynamics.step(self.state, checked_actions(action, self.action_space, 1), self.np_random)
        self._running = not ended[0]
        return self.dynamics.observe(self.state)[0], float(rewards[0]), bool(ended[0]), False, {}

    def render(self) -> None:
        """There is nothing to draw."""


class ArrayVectorEnv(VectorEnv):
    """`num_envs` lanes of `dynamics`. As is Gymnasium's default, a lane resets on the step after its episode ends."""

    def __init__(self, dynamics: Dynamics, num_envs: int) -> None:
        check_count("num_envs", num_envs)
        self.dynamics = dynamics
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space = dynamics.observation_space
        self.single_action_space = dynamics.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.dynamics.start(self.num_envs, self.np_random)
        self._ended = np.zeros(self.num_envs, bool)
        return self.dynamics.observe(self.state), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        actions = checked_actions(actions, self.single_action_space, self.num_envs)
        live = ~self._ended
        rewards, ended = np.zeros(self.num_envs), np.zeros(self.num_envs, bool)
        if live.any():
            part = take(self.state, live)
            rewards[live], ended[live] = self.dynamics.step(part, actions[live], self.np_random)
            put(self.state, live, part)
        self.dynamics.restart(self.state, self._ended, self.np_random)
        self._ended = ended.copy()
        return self.dynamics.observe(self.state), rewards, ended, np.zeros(self.num_envs, bool), {}
