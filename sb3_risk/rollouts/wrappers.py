"""Wrappers that show the policy the return so far and the elapsed time.

The best policy for a risk measure depends on both. The default policy standardises its inputs and saves that scaling
with its weights, so rewards of any size work, and the wrappers have no statistics to keep in step between envs.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_risk.rollouts.env_setup import reward_normalizer
from sb3_risk.rollouts.play import Rows, select
from sb3_risk_envs.checks import check_number


class _Progress:
    """Tracks each lane's episode and adds [elapsed steps, return so far] to its observation.

    A vector grows by two, with a discrete one first made one-hot. A dict gains the key "progress". Anything else
    goes under the key "observation" of such a dict, which needs `MultiInputPolicy`.
    """

    def __init__(self, space: Any, n_lanes: int, gamma: float, return_scale: float) -> None:
        check_number("gamma", gamma, at_least=0, at_most=1)
        check_number("return_scale", return_scale, above=0)
        self._inner, self._gamma, self._return_scale = space, gamma, return_scale
        self.elapsed, self.returns = np.zeros(n_lanes), np.zeros(n_lanes)
        largest = float(np.finfo(np.float32).max)
        extra = spaces.Box(np.array([0, -largest], np.float32), largest)
        if isinstance(space, spaces.Dict):
            if "progress" in space.spaces:
                raise ValueError('The observation already has a key "progress"')
            self.space: spaces.Space = spaces.Dict({**space.spaces, "progress": extra})
        elif is_image_space(space) or len(space.shape) > 1:
            self.space = spaces.Dict({"observation": space, "progress": extra})
        else:
            flat: Any = spaces.flatten_space(space)
            low, high = np.append(flat.low, extra.low), np.append(flat.high, extra.high)
            self.space = spaces.Box(low.astype(np.float32), high.astype(np.float32))

    def advance(self, rewards: Any) -> None:
        self.returns += self._gamma**self.elapsed * rewards
        self.elapsed += 1

    def restart(self, lanes: Any) -> None:
        self.elapsed[lanes], self.returns[lanes] = 0, 0

    def observe(self, observation: Any, lane: int) -> Rows:
        is_dict = isinstance(observation, dict)
        batch = (
            {key: np.asarray(value)[None] for key, value in observation.items()} if is_dict else np.array([observation])
        )
        return select(self.observe_batch(batch, [lane]), 0)

    def observe_batch(self, observations: Rows, lanes: Any = slice(None)) -> Rows:
        extra = np.stack([self.elapsed[lanes], self.returns[lanes] / self._return_scale], axis=1, dtype=np.float32)
        if isinstance(self.space, spaces.Dict):
            return (observations if isinstance(observations, dict) else {"observation": observations}) | {
                "progress": extra
            }
        if not isinstance(self._inner, spaces.Box):
            observations = np.array([spaces.flatten(self._inner, row) for row in observations])
        return np.concatenate([observations.reshape(len(extra), -1), extra], axis=1, dtype=np.float32)


class ObserveProgress(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Adds [elapsed steps, return so far] to a `gym.Env`'s observation.

    :param gamma: the algorithm's discount, if it is below 1
    :param return_scale: a divisor for the return, for a custom features extractor that does not scale its inputs
    """

    def __init__(self, env: gym.Env, gamma: float = 1.0, return_scale: float = 1.0) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, gamma=gamma, return_scale=return_scale)
        super().__init__(env)
        self._progress = _Progress(env.observation_space, 1, gamma, return_scale)
        self.observation_space = self._progress.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._progress.restart(0)
        return self._progress.observe(observation, 0), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._progress.advance(reward)
        return self._progress.observe(observation, 0), reward, terminated, truncated, info


class VecObserveProgress(VecEnvWrapper):
    """`ObserveProgress` for a `VecEnv`. Over a `VecNormalize` it shows the real return."""

    def __init__(self, venv: VecEnv, gamma: float = 1.0, return_scale: float = 1.0) -> None:
        self._progress = _Progress(venv.observation_space, venv.num_envs, gamma, return_scale)
        super().__init__(venv, observation_space=self._progress.space)

    def reset(self) -> Rows:
        self._progress.restart(slice(None))
        return self._progress.observe_batch(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        normalizer = reward_normalizer(self.venv)
        self._progress.advance(rewards if normalizer is None else normalizer.get_original_reward())
        for lane in np.flatnonzero(dones).tolist():
            if "terminal_observation" in infos[lane]:
                infos[lane]["terminal_observation"] = self._progress.observe(infos[lane]["terminal_observation"], lane)
            self._progress.restart(lane)
        return self._progress.observe_batch(observations), rewards, dones, infos
