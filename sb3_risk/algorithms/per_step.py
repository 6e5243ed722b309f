"""Risk as the variance of the per-step reward: existing algorithms on the reward r − λ(r − y)².

Its expected sum over an episode is highest where y is the mean reward per step, and for a fixed y it is risk-neutral.
"""

from collections import deque
from typing import Any

import numpy as np
from sb3_contrib import TRPO
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.algorithms.base import RiskAlgorithm
from sb3_risk.policies import check_not_recurrent
from sb3_risk.rollouts.env_setup import as_vec_env, reward_normalizer
from sb3_risk.rollouts.gymnasium_vector import GymnasiumVecEnv
from sb3_risk.rollouts.rows import check_finite
from sb3_risk_envs.checks import check_number

REWARD_WINDOW = 10_000


class RecentEpisodes:
    """The length, mean reward and summed squared deviation of each of the last hundred episodes."""

    def __init__(self, n_lanes: int) -> None:
        self._running = np.zeros((3, n_lanes))
        self._ended: deque[np.ndarray] = deque(maxlen=100)

    def add(self, rewards: np.ndarray, dones: np.ndarray) -> None:
        lengths, means, squares = self._running
        lengths += 1
        surprises = rewards - means
        means += surprises / lengths
        squares += surprises * (rewards - means)
        self._ended.extend(self._running.T[dones])
        self._running[:, dones] = 0

    def objective(self, risk_aversion: float) -> float:
        """Until an episode has ended, those in progress stand in."""
        lengths, means, squares = np.transpose(self._ended) if self._ended else self._running
        spread = squares + lengths * (means - np.average(means, weights=lengths)) ** 2
        return float(np.mean(lengths * means - risk_aversion * spread))


class PerStepVariance(RiskAlgorithm):
    """Maximises E[Σ r − λ(r − y)²] over an episode, with y the mean reward per step. Other arguments go to SB3."""

    default_timesteps = 200_000

    def __init__(self, policy: Any, env: Any, *args: Any, risk_aversion: float = 1.0, **kwargs: Any) -> None:
        check_not_recurrent(policy)
        self.risk_aversion = risk_aversion
        self.mean_reward = 0.0
        super().__init__(policy, env, *args, **kwargs)

    def transform(self, rewards: np.ndarray) -> np.ndarray:
        """r − λ(r − y)². A `VecNormalize` lends its scale but not its clipping, which would hide large losses."""
        transformed = rewards - self.risk_aversion * (rewards - self.mean_reward) ** 2
        normalizer = None if self.env is None else reward_normalizer(self.env)
        if normalizer is not None and normalizer.norm_reward:
            return transformed / np.sqrt(normalizer.ret_rms.var + normalizer.epsilon)
        return transformed

    def _fit_mean_reward(self, rewards: np.ndarray) -> None:
        self.mean_reward = float(rewards.mean(dtype=np.float64))
        self.logger.record("risk/objective", self._episodes.objective(self.risk_aversion))
        self.logger.record("risk/reward_mean", self.mean_reward)
        self.logger.record("risk/reward_variance", float(rewards.var(dtype=np.float64)))

    def _real_rewards(self, shown: np.ndarray, dones: np.ndarray) -> np.ndarray:
        """Those of the step that the env has just taken, which this notes."""
        normalizer = reward_normalizer(self.env)  # type: ignore[arg-type]
        rewards = np.array(normalizer.get_original_reward() if normalizer else shown, np.float64)
        check_finite("reward", rewards)
        self._episodes.add(rewards, dones)
        return rewards

    def _run(self, *args: Any, **options: Any) -> None:
        if options["reset_num_timesteps"] or self._last_obs is None or not hasattr(self, "_episodes"):
            self._episodes = RecentEpisodes(self.n_envs)
        super()._run(*args, **options)

    def _check_settings(self) -> None:
        check_number("risk_aversion", self.risk_aversion, at_least=0)

    def _default_timesteps(self, env: VecEnv) -> int:
        return self.default_timesteps

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_episodes"]

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        vec_env = as_vec_env(env, verbose, monitor_wrapper)
        if isinstance(vec_env.unwrapped, GymnasiumVecEnv):
            raise ValueError("A Gymnasium vector env's reset steps would count as rewards. Use SB3's make_vec_env.")
        return vec_env


class _Recorded:
    """Stands in for a model's `VecEnv` during a rollout. It keeps the shown rewards and the real ones."""

    def __init__(self, env: VecEnv, real_rewards: Any) -> None:
        self._env, self._real_rewards = env, real_rewards
        self.rewards: list[np.ndarray] = []

    def step(self, actions: np.ndarray) -> Any:
        observations, shown, dones, infos = self._env.step(actions)
        self.rewards.append(np.stack([shown, self._real_rewards(shown, dones)]))
        # SB3 adds a float32 tensor to this array at a time limit.
        return observations, shown.astype(np.float32), dones, infos

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class OnPolicyPerStepVariance(PerStepVariance, OnPolicyAlgorithm):
    """y is the mean reward of the rollout."""

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        recorded: Any = _Recorded(env, self._real_rewards)
        if not super().collect_rollouts(recorded, callback, rollout_buffer, n_rollout_steps):
            return False
        shown, real = np.stack(recorded.rewards, axis=1)
        self._fit_mean_reward(real)
        # At a time limit SB3 has added γV to the reward. That part is already in transformed units, and stays.
        rollout_buffer.rewards[:] = rollout_buffer.rewards - shown.astype(np.float32) + self.transform(real)
        last_values = self.policy.predict_values(obs_as_tensor(self._last_obs, self.device)).detach()  # type: ignore[arg-type]
        rollout_buffer.compute_returns_and_advantage(last_values, self._last_episode_starts)  # type: ignore[arg-type]
        return True


class MVPI(OnPolicyPerStepVariance, PPO):
    """Mean-variance policy iteration (Zhang et al. 2021), with PPO as its risk-neutral learner."""


class TRVO(OnPolicyPerStepVariance, TRPO):
    """Trust region volatility optimisation (Bisi et al. 2020), on sb3-contrib's TRPO."""


class MVPITD3(PerStepVariance, TD3):
    """MVPI with TD3 (Zhang et al. 2021). The buffer keeps real rewards, and y is the mean of the last 10,000."""

    replay_buffer: Any
    default_timesteps = 50_000

    def _build(self) -> None:
        # SB3 keeps a buffer that exists, though it is tied to the device.
        self.replay_buffer = None if hasattr(self, "policy") else self.replay_buffer
        super()._build()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        buffer, transformed = self.replay_buffer, []
        n_rows = min(buffer.size(), max(1, REWARD_WINDOW // self.n_envs))
        self._fit_mean_reward(buffer.rewards[np.arange(buffer.pos - n_rows, buffer.pos)])

        def transform(rewards: np.ndarray, env: Any = None) -> np.ndarray:
            transformed.append(True)
            return self.transform(rewards).astype(np.float32)

        # SB3's replay buffers pass each sampled reward through this private hook, before any n-step sum.
        buffer._normalize_reward = transform
        try:
            super().train(gradient_steps, batch_size)
        finally:
            del buffer._normalize_reward
        if gradient_steps and not transformed:
            raise RuntimeError(f"{type(buffer).__name__} bypassed the risk-averse reward, so it cannot serve MVPITD3")

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        *args: Any,
    ) -> None:
        self._real_rewards(reward, dones)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, *args)
