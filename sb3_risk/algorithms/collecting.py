"""Collects batches of whole episodes."""

import math
import time
from abc import abstractmethod
from typing import Any

import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.actor import make_actor
from sb3_risk.algorithms.base import OnPolicyBase
from sb3_risk.rollouts.batched_env import array_dynamics
from sb3_risk.rollouts.buffer import EpisodeBuffer
from sb3_risk.rollouts.callback_support import reads_steps, watches_steps
from sb3_risk.rollouts.play import IDLE, Choice, Rows, can_rest_lanes, play_arrays, play_vec_env
from sb3_risk.rollouts.playback import Replay
from sb3_risk_envs.checks import check_count
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics

MAX_BATCH_EPISODES = 10_000_000

# In a smaller batch, a twin would be too large a part of the other episodes that u is estimated from.
LEAST_TWINNED = 128


class EpisodeCollector(OnPolicyBase):
    """An algorithm whose rollouts are whole episodes, each played by one policy."""

    rollout_buffer: EpisodeBuffer

    def __init__(
        self, *args: Any, n_episodes: int | None = None, max_episode_steps: int = MAX_HORIZON, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.n_episodes = n_episodes
        self.max_episode_steps = max_episode_steps
        self.mean_episode_length: float | None = None

    @abstractmethod
    def _default_batch(self) -> tuple[int, int]:
        """The episodes and the steps that a batch should at least hold, when the user sets neither."""

    @abstractmethod
    def _least_episodes(self) -> int:
        """The fewest episodes from which the estimator gets a gradient."""

    @abstractmethod
    def _note_batch(self) -> None:
        """Called when a batch is complete, before callbacks hear of it."""

    @property
    @abstractmethod
    def _wants_twins(self) -> bool:
        """Whether to play each episode of array dynamics twice, with the same luck and fresh actions."""

    def _check_settings(self) -> None:
        super()._check_settings()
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
        if not issubclass(self.rollout_buffer_class or EpisodeBuffer, EpisodeBuffer):
            raise ValueError("rollout_buffer_class must be a subclass of sb3_risk.buffer.EpisodeBuffer")

    def _setup_model(self) -> None:
        super()._setup_model()
        buffer_class: Any = self.rollout_buffer_class or EpisodeBuffer
        self.rollout_buffer = buffer_class(
            0, self.observation_space, self.action_space, self.device, gamma=self.gamma, **self.rollout_buffer_kwargs
        )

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
        self.mean_episode_length = self.rollout_buffer.mean_length
        self._episode_num += self.rollout_buffer.n_episodes
        self.lifetime_timesteps += self.num_timesteps - self._batch_start
        self._note_batch()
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
        length = buffer.mean_length if buffer.n_episodes else self.mean_episode_length
        wanted = max(
            least_episodes - buffer.n_episodes, math.ceil((wanted_steps - buffer.pos) / length) if length else 1
        )
        if self.n_episodes and array_dynamics(self.env):
            return wanted
        multiple = math.lcm(self.n_envs, 2 if wanted >= LEAST_TWINNED else 1)
        return multiple * math.ceil(wanted / multiple)

    def _collect_arrays(self, dynamics: Dynamics, callback: BaseCallback) -> bool:
        buffer, watched, finals = self.rollout_buffer, watches_steps(callback), []
        while n_episodes := self._next_round():
            streams = [self.rng]
            if self._wants_twins and n_episodes >= LEAST_TWINNED and n_episodes % 2 == 0:
                luck, n_episodes = self.rng.integers(2**63), n_episodes // 2
                streams = [np.random.default_rng(luck) for _ in range(2)]
                buffer.twin_rounds.append((buffer.n_episodes, n_episodes))
            for stream in streams:
                finals.append(np.empty((n_episodes * watched, *dynamics.observation_space.shape), np.float32))
                for step in play_arrays(dynamics, self._act, n_episodes, stream):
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
        return Replay(buffer, np.concatenate(finals), self.n_envs, elapsed).show(callback)

    def _collect_vec_env(self, env: VecEnv, callback: BaseCallback) -> bool:
        buffer, self.collecting = self.rollout_buffer, True
        # A callback of the user's may count on a real step, and its info, from every lane on every call.
        rest = can_rest_lanes(env) and not reads_steps(callback)
        while n_episodes := self._next_round():
            start, self._last_obs = env.reset() if self._last_obs is None else self._last_obs, None
            for step in play_vec_env(env, self._act, start, n_episodes, self.max_episode_steps, rest):
                n_stored = buffer.pos
                buffer.add_step(step)
                self.num_timesteps += buffer.pos - n_stored if rest else env.num_envs
                new_obs, dones, infos = step.new_observations, step.dones, step.infos or []
                callback.update_locals(
                    {
                        "actions": step.choice.actions,
                        "rewards": step.rewards,
                        "dones": dones,
                        "infos": infos,
                        "new_obs": new_obs,
                    }
                )
                if not callback.on_step():
                    return False
                if np.count_nonzero(dones):
                    ended = np.flatnonzero(dones & (step.episodes != IDLE))
                    self._update_info_buffer([infos[lane] for lane in ended], dones[ended])
            buffer.end_round(n_episodes)
            # A lane that is in the middle of an episode would carry it over to the next policy.
            self._last_obs = new_obs if rest or dones.all() else None
        self.collecting = False
        buffer.finish()
        return True

    def _act(self, observations: Rows) -> Choice:
        return self.actor.sample(observations, self.rng, get_action_masks(self._vec_env) if self._masked else None)
