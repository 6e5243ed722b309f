"""The half of an episodic algorithm that meets SB3: envs, policies, callbacks, logs and batches of whole episodes."""

import math
import time
from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.actor import make_actor
from sb3_risk.batched_env import array_dynamics
from sb3_risk.buffer import EpisodeBuffer
from sb3_risk.callback_support import BatchProgressBar, check_separate_eval_envs, replay, watches_steps
from sb3_risk.env_setup import AnyEnv, as_vec_env, check_trainable
from sb3_risk.play import IDLE, Choice, Rows, play_arrays, play_vec_env
from sb3_risk.policies import check_actor_critic, with_defaults
from sb3_risk.saving import SafeSaving
from sb3_risk.threads import is_small, threads_for
from sb3_risk_envs.checks import check_count, check_number
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics

MAX_BATCH_EPISODES = 10_000_000


class EpisodeCollector(SafeSaving, OnPolicyAlgorithm):
    """An `OnPolicyAlgorithm` whose rollouts are whole episodes, each played by one policy."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = PPO.policy_aliases
    rollout_buffer: EpisodeBuffer

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        *,
        n_episodes: int | None = None,
        n_steps: int | None = None,
        gamma: float = 1.0,
        max_episode_steps: int = MAX_HORIZON,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        device: th.device | str = "auto",
        **kwargs: Any,
    ) -> None:
        check_actor_critic(policy)
        settings: dict[str, Any] = {
            "policy": policy,
            "env": None if env is None else as_vec_env(env, kwargs.get("verbose", 0)),
            "n_steps": n_steps,
            "supported_action_spaces": (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        }
        super().__init__(
            gamma=gamma, use_sde=use_sde, sde_sample_freq=sde_sample_freq, device=device, **settings, **kwargs
        )
        self.n_episodes = n_episodes
        self.max_episode_steps = max_episode_steps
        self.policy_defaults: dict[str, Any] = {}
        if self.env is not None:
            self.policy_class, self.policy_defaults = with_defaults(
                self.policy_class, self.observation_space, self.action_space, is_masking_supported(self.env)
            )
        self.mean_episode_length: float | None = None
        self.lifetime_timesteps = 0
        self.random_stream: int | None = None
        self.collecting = False
        self._automatic_device = device == "auto"

    @abstractmethod
    def _default_timesteps(self) -> int:
        """The budget of `learn()`."""

    @abstractmethod
    def _default_batch(self) -> tuple[int, int]:
        """The episodes and the steps that a batch should at least hold, when the user sets neither."""

    @abstractmethod
    def _least_episodes(self) -> int:
        """The fewest episodes from which the estimator gets a gradient."""

    @abstractmethod
    def _record_batch(self) -> None:
        """Log what the new batch shows."""

    def _check_settings(self) -> None:
        check_number("gamma", self.gamma, at_least=0, at_most=1)
        check_count("max_episode_steps", self.max_episode_steps)
        if self.n_steps is not None:
            check_count("n_steps", self.n_steps)
        if self.n_episodes is not None:
            check_count("n_episodes", self.n_episodes, at_most=MAX_BATCH_EPISODES)
            if self.n_episodes < self._least_episodes():
                raise ValueError(
                    f"n_episodes={self.n_episodes} is too small a batch: {type(self).__name__} needs at least "
                    f"{self._least_episodes()} episodes to estimate the gradient of its objective"
                )
        if self.use_sde:
            raise ValueError("use_sde=True is not supported: gSDE's log-probabilities are not an episode's likelihood")
        if not issubclass(self.rollout_buffer_class or EpisodeBuffer, EpisodeBuffer):
            raise ValueError("rollout_buffer_class must be a subclass of sb3_risk.buffer.EpisodeBuffer")
        if self.env is not None:
            self._check_env(self.env)

    def _check_env(self, env: VecEnv) -> None:
        check_trainable(env)
        if self._masked and not is_masking_supported(env):
            raise ValueError(f"{self.policy_class.__name__} needs an env with an action_masks() method")

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError("env is None: pass an env, a VecEnv or an env id")
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **self.policy_defaults | self.policy_kwargs
        )
        if self._automatic_device and is_small(self.policy):
            self.device = th.device("cpu")
        self.policy.to(self.device)
        buffer_class: Any = self.rollout_buffer_class or EpisodeBuffer
        self.rollout_buffer = buffer_class(
            0, self.observation_space, self.action_space, self.device, gamma=self.gamma, **self.rollout_buffer_kwargs
        )

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None or self.random_stream is None:
            self.random_stream = int(np.random.randint(2**31))
        if seed is not None and self.env is not None:
            # SB3 seeds lane i with seed + i, so that runs with seeds 0 and 1 would share all lanes but one.
            self.env.seed(self.random_stream + self.lifetime_timesteps)

    @staticmethod
    def _wrap_env(env: AnyEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, verbose, monitor_wrapper)

    def set_env(self, env: AnyEnv, force_reset: bool = True) -> None:
        """As in SB3, but the number of envs may change, and an id is accepted."""
        vec_env = as_vec_env(env, self.verbose)
        self._check_env(vec_env)
        n_envs, self.n_envs = self.n_envs, vec_env.num_envs
        try:
            super().set_env(vec_env)
        except ValueError:
            self.n_envs = n_envs
            raise

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Any]:
        """As in SB3. `action_masks` is for maskable policies."""
        masks = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **masks)

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3, but `total_timesteps` has a default. The last batch finishes its episodes, so it may overshoot."""
        if self.env is None:
            raise ValueError("This model has no env to learn in: pass env= to load, or call set_env")
        budget = self._default_timesteps() if total_timesteps is None else total_timesteps
        check_number("total_timesteps", budget, at_least=0)
        # The env may have been stepped since the last run, so this one starts with a reset.
        self._last_obs = None
        # A resumed run continues as if it had never been saved, and does not replay its first episodes.
        self.rng = np.random.default_rng([self.random_stream or 0, self.lifetime_timesteps])
        self._begin_run(int(budget))
        bar, callback = BatchProgressBar(), self._as_callback(callback)
        if not array_dynamics(self.env):
            check_separate_eval_envs(callback, self.env)
        try:
            with threads_for(self.policy) as self._helper:
                watchers = CallbackList([callback, bar]) if progress_bar else callback
                name = tb_log_name or type(self).__name__
                super().learn(int(budget), watchers, log_interval, name, reset_num_timesteps)
        except KeyboardInterrupt:
            self._end_run()
            raise
        finally:
            self.collecting = False
            if hasattr(bar, "pbar"):
                bar.pbar.close()
        self._end_run()
        return self

    def _begin_run(self, budget: int) -> None:
        """Called as `learn` starts."""

    def _end_run(self) -> None:
        """Called as `learn` finishes, is stopped by a callback, or is interrupted."""

    @staticmethod
    def _as_callback(callback: MaybeCallback) -> BaseCallback:
        if isinstance(callback, BaseCallback):
            return callback
        return CallbackList(callback) if isinstance(callback, list) else ConvertCallback(callback)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill `self.rollout_buffer` with one batch of episodes. False if a callback stopped the run."""
        # Training too stays in this mode: with dropout, the likelihood would not be that of the policy that acted.
        self.policy.set_training_mode(False)
        self._batch_start = self.num_timesteps
        self.rollout_buffer.reset()
        callback.on_rollout_start()
        self.actor = make_actor(self.policy)
        dynamics = array_dynamics(env)
        if not (self._collect_arrays(dynamics, callback) if dynamics else self._collect_vec_env(env, callback)):
            return False
        self.mean_episode_length = self.rollout_buffer.pos / self.rollout_buffer.n_episodes
        self._episode_num += self.rollout_buffer.n_episodes
        self.lifetime_timesteps += self.num_timesteps - self._batch_start
        self._record_batch()
        callback.update_locals({"env": env, "rollout_buffer": self.rollout_buffer})
        callback.on_rollout_end()
        return True

    def _next_round(self) -> int:
        """How many more episodes the batch needs. Each round's size is fixed before it is played."""
        buffer = self.rollout_buffer
        if self.n_episodes is None and self.n_steps is None:
            least_episodes, wanted_steps = self._default_batch()
            least_steps = wanted_steps // 2
        else:
            least_episodes = self.n_episodes or self._least_episodes()
            least_steps = (self.n_steps or 0) * self.n_envs
            # The margin makes a second round rare, so that the batch's size seldom depends on its own episodes.
            wanted_steps = math.ceil(1.05 * least_steps) if not self.n_episodes else least_steps
        if buffer.n_episodes and buffer.pos >= least_steps:
            return 0
        length = buffer.pos / buffer.n_episodes if buffer.n_episodes else self.mean_episode_length
        wanted = max(least_episodes - buffer.n_episodes, math.ceil((wanted_steps - buffer.pos) / length) if length else 1)
        if self.n_episodes and array_dynamics(self.env):
            return wanted
        return self.n_envs * math.ceil(wanted / self.n_envs)

    def _collect_arrays(self, dynamics: Dynamics, callback: BaseCallback) -> bool:
        buffer, watched, finals = self.rollout_buffer, watches_steps(callback), []
        while n_episodes := self._next_round():
            finals.append(np.empty((n_episodes if watched else 0, *dynamics.observation_space.shape), np.float32))
            for step in play_arrays(dynamics, self._act, n_episodes, self.rng):
                buffer.add_step(step)
                if watched:
                    finals[-1][step.episodes[step.dones]] = step.new_observations[step.dones]
            buffer.end_round(n_episodes)
        buffer.finish()

        elapsed = (time.time_ns() - self.start_time) / 1e9
        totals = buffer.episode_sums(buffer.rewards)
        recent = list(zip(totals.tolist(), buffer.episode_lengths.tolist(), strict=True))[-self._stats_window_size :]
        self._update_info_buffer([{"episode": {"r": total, "l": length, "t": elapsed}} for total, length in recent])
        if not watched:
            self.num_timesteps += buffer.pos
            return True
        for n_live, step_locals in replay(buffer, np.concatenate(finals), self.n_envs, elapsed):
            self.num_timesteps += n_live
            callback.update_locals(step_locals)
            if not callback.on_step():
                return False
        return True

    def _collect_vec_env(self, env: VecEnv, callback: BaseCallback) -> bool:
        buffer, self.collecting = self.rollout_buffer, True
        while n_episodes := self._next_round():
            start, self._last_obs = env.reset() if self._last_obs is None else self._last_obs, None
            for step in play_vec_env(env, self._act, start, n_episodes, self.max_episode_steps):
                buffer.add_step(step)
                self.num_timesteps += env.num_envs
                new_obs, dones, infos = step.new_observations, step.dones, step.infos or []
                callback.update_locals(
                    {"actions": step.choice.actions, "rewards": step.rewards, "dones": dones, "infos": infos, "new_obs": new_obs}
                )
                if not callback.on_step():
                    return False
                if np.count_nonzero(dones):
                    ended = np.flatnonzero(dones & (step.episodes != IDLE))
                    self._update_info_buffer([infos[lane] for lane in ended], dones[ended])
            buffer.end_round(n_episodes)
            # A lane that is in the middle of an episode would carry it over to the next policy.
            self._last_obs = new_obs if dones.all() else None
        self.collecting = False
        buffer.finish()
        return True

    @property
    def _budget(self) -> int:
        return max(1, self._total_timesteps - self._num_timesteps_at_start)

    @property
    def _batch_share(self) -> float:
        """The share of this call's budget that the latest batch took."""
        return min(1.0, (self.num_timesteps - self._batch_start) / self._budget)

    @property
    def _run_progress(self) -> float:
        """How far through this call of `learn` the middle of the latest batch lies.

        SB3's own progress counts earlier calls too, so in a loop of short calls it would always be near the end.
        """
        end = min(self.num_timesteps, self._total_timesteps)
        return ((self._batch_start + end) / 2 - self._num_timesteps_at_start) / self._budget

    @property
    def _masked(self) -> bool:
        return issubclass(self.policy_class, MaskableActorCriticPolicy)

    def _act(self, observations: Rows) -> Choice:
        return self.actor.sample(observations, self.rng, get_action_masks(self.env) if self._masked else None)  # type: ignore[arg-type]

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last batch overshoots, which would take a linear schedule below zero.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def _excluded_save_params(self) -> list[str]:
        transient = ["actor", "rng", "_helper", "collecting", "_automatic_device", "_last_obs", "_last_original_obs"]
        return [*super()._excluded_save_params(), *transient, "_last_episode_starts"]
