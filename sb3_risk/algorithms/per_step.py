"""Risk as the variance of the per-step reward: existing algorithms on the reward r − λr² + 2λry.

(E r)² = max over y of 2y·E r − y², so for y fixed at the mean reward per step the problem is risk-neutral.
"""

from typing import Any, Self

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3 import PPO, TD3
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.policies import check_not_recurrent
from sb3_risk.products import fast_products
from sb3_risk.rollouts.callback_support import check_separate_eval_envs
from sb3_risk.rollouts.env_setup import as_vec_env, check_trainable, reward_normalizer
from sb3_risk.rollouts.gymnasium_vector import GymnasiumVecEnv
from sb3_risk.rollouts.play import check_finite
from sb3_risk.saving import SafeSaving
from sb3_risk.threads import is_small, threads_for
from sb3_risk_envs.checks import check_number

REWARD_WINDOW = 10_000


class PerStepVariance(SafeSaving):
    """Maximises E[r] − λ·Var[r] over the steps that the policy takes. Other arguments go to SB3's algorithm."""

    replay_buffer: Any

    default_timesteps = 200_000

    def __init__(self, policy: Any, env: Any, *args: Any, risk_aversion: float = 1.0, **kwargs: Any) -> None:
        check_not_recurrent(policy)
        self.risk_aversion = risk_aversion
        self.mean_reward = 0.0
        self._automatic_device = kwargs.get("device", "auto") == "auto"
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        check_number("risk_aversion", self.risk_aversion, at_least=0)
        if self.env is not None:
            check_trainable(self.env)
        super()._setup_model()  # type: ignore[safe-super]
        if self._automatic_device and self.device.type != "cpu" and is_small(self.policy):
            # The buffer too is tied to the device, so everything is set up again.
            self.device, self.replay_buffer = th.device("cpu"), None
            self._setup_model()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_automatic_device"]

    def transform(self, rewards: np.ndarray) -> np.ndarray:
        """r − λr² + 2λry. A `VecNormalize` lends its scale but not its clipping, which would hide large losses."""
        transformed = rewards * (1 + self.risk_aversion * (2 * self.mean_reward - rewards))
        normalizer = None if self.env is None else reward_normalizer(self.env)
        if normalizer is not None and normalizer.norm_reward:
            return transformed / np.sqrt(normalizer.ret_rms.var + normalizer.epsilon)
        return transformed

    def _fit_mean_reward(self, rewards: np.ndarray) -> None:
        check_finite("reward", rewards)
        self.mean_reward, variance = float(rewards.mean(dtype=np.float64)), float(rewards.var(dtype=np.float64))
        self.logger.record("risk/objective", self.mean_reward - self.risk_aversion * variance)
        self.logger.record("risk/reward_mean", self.mean_reward)
        self.logger.record("risk/reward_variance", variance)

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3, but `total_timesteps` has a default."""
        budget = self.default_timesteps if total_timesteps is None else total_timesteps
        name = tb_log_name or type(self).__name__
        with threads_for(self.policy):
            return super().learn(budget, callback, log_interval, name, reset_num_timesteps, progress_bar)  # type: ignore[safe-super]

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        callback = super()._init_callback(callback, progress_bar)
        check_separate_eval_envs(callback, self.env)  # type: ignore[arg-type]
        return callback

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        vec_env = as_vec_env(env, verbose, monitor_wrapper)
        if isinstance(vec_env.unwrapped, GymnasiumVecEnv):
            raise ValueError("A Gymnasium vector env's reset steps would count as rewards. Use SB3's make_vec_env.")
        return vec_env


class _Recorded:
    """Stands in for a `VecEnv` during a rollout, noting the rewards that it shows and the real ones."""

    def __init__(self, env: VecEnv) -> None:
        self._env, self._normalizer = env, reward_normalizer(env)
        self.rewards: list[np.ndarray] = []

    def step(self, actions: np.ndarray) -> Any:
        result = self._env.step(actions)
        shown = np.array(result[1], np.float64)
        self.rewards.append(np.stack([shown, self._normalizer.get_original_reward() if self._normalizer else shown]))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


class OnPolicyPerStepVariance(PerStepVariance, OnPolicyAlgorithm):
    """y is the mean reward of the rollout."""

    def _maybe_recommend_cpu(self, *args: Any, **kwargs: Any) -> None:
        if not self._automatic_device:
            super()._maybe_recommend_cpu(*args, **kwargs)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        recorded: Any = _Recorded(env)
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

    default_timesteps = 50_000

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        buffer = self.replay_buffer
        n_rows = min(buffer.size(), max(1, REWARD_WINDOW // self.n_envs))
        self._fit_mean_reward(buffer.rewards[np.arange(buffer.pos - n_rows, buffer.pos)])
        # Every SB3 replay buffer passes each sampled reward through this hook, before any n-step sum.
        buffer._normalize_reward = lambda rewards, env=None: self.transform(rewards).astype(np.float32)
        try:
            with fast_products(self.policy, batch_size):
                super().train(gradient_steps, batch_size)
        finally:
            del buffer._normalize_reward

    def _store_transition(
        self, replay_buffer: Any, buffer_action: np.ndarray, new_obs: Any, reward: np.ndarray, *args: Any
    ) -> None:
        check_finite("reward", reward)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, *args)
