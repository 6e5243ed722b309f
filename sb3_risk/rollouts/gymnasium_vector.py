"""A Gymnasium vector env as an SB3 `VecEnv`, for whole-episode collection."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn


class GymnasiumVecEnv(VecEnv):
    """Follows the env's declared autoreset mode.

    Under `NEXT_STEP`, a lane spends one step on each reset. `resetting` marks those lanes after each `step`,
    and the collector leaves them out of every episode.
    """

    def __init__(self, env: VectorEnv) -> None:
        if "autoreset_mode" not in env.metadata:
            raise ValueError(f"{env} must declare metadata['autoreset_mode'], or its episodes cannot be told apart")
        self.env = DictInfoToList(env)
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> VecEnvObs:
        observations, _ = self.env.reset(seed=self._seeds[0])
        self._reset_seeds()
        self.resetting = self._will_reset = np.zeros(self.num_envs, bool)
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, infos = self.env.step(self._actions)
        dones = terminated | truncated
        if self._mode is AutoresetMode.NEXT_STEP:
            self.resetting, self._will_reset = self._will_reset, dones
        elif self._mode is AutoresetMode.DISABLED and dones.any():
            observations, _ = self.env.reset(options={"reset_mask": dones})
        return observations, rewards, dones, infos

    def close(self) -> None:
        self.env.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self.env.unwrapped, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self.env.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"Cannot call {method_name} on a Gymnasium vector env: use one of SB3's VecEnvs")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        # A vector wrapper counts as the single-env wrapper of the same name.
        layers: list[Any] = [self.env, *getattr(self.env.unwrapped, "envs", [])]
        for layer in layers:
            if isinstance(layer, gym.Wrapper | VectorWrapper):
                layers.append(layer.env)
        found = any(type(layer).__name__ == wrapper_class.__name__ for layer in layers)
        return [found for _ in self._get_indices(indices)]
