"""Makes SB3's callbacks see what they would see under PPO, although episodes are played in bulk."""

from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_risk.rollouts.batched_env import final_info
from sb3_risk.rollouts.buffer import EpisodeBuffer
from sb3_risk.rollouts.callback_support import count_calls, quiet_calls


class Replay:
    """A batch as `n_envs` lanes would have played it, tick by tick.

    Lane i plays episodes i, i + n_envs, … A lane with nothing left repeats its last step, with no reward and no end.
    """

    def __init__(self, buffer: EpisodeBuffer, final_observations: np.ndarray, n_envs: int, elapsed: float) -> None:
        self._buffer, self._final_observations, self._elapsed = buffer, final_observations, elapsed
        self._lane_of_episode = np.arange(buffer.n_episodes) % n_envs
        self._lengths = np.bincount(self._lane_of_episode, buffer.episode_lengths, n_envs).astype(int)

    def show(self, callback: BaseCallback) -> bool:
        """Call `callback` on each tick, and add the tick's steps to `num_timesteps`. False if it stops the run."""
        model, n_envs, n_ticks = callback.model, len(self._lengths), int(self._lengths.max())
        tick, watchful = 0, False
        while tick < n_ticks:
            if not watchful and (n_quiet := int(min(quiet_calls(callback, n_envs), n_ticks - tick))):
                model.num_timesteps += int((self._lengths - tick).clip(0, n_quiet).sum())
                count_calls(callback, n_quiet)
                tick += n_quiet
                continue
            n_live, step_locals = self._tick(tick)
            model.num_timesteps += n_live
            callback.update_locals(step_locals)
            if not callback.on_step():
                return False
            tick += 1
            # A callback that needs two calls in a row probably needs them all, and asking costs more than calling.
            watchful = watchful or not quiet_calls(callback, n_envs)
        return True

    def _tick(self, tick: int) -> tuple[int, dict[str, Any]]:
        n_live, any_done, actions, rewards, dones, new_observations, episodes, totals = self._tables
        infos: list[dict[str, Any]] = [{} for _ in range(len(self._lengths))]
        if any_done[tick]:
            for lane in dones[tick].nonzero()[0]:
                ended = episodes[tick, lane]
                length = self._buffer.episode_lengths[ended]
                infos[lane] = final_info(self._final_observations[ended], totals[ended], length, self._elapsed)
        return n_live[tick], {
            "actions": actions[tick],
            "rewards": rewards[tick],
            "dones": dones[tick],
            "infos": infos,
            "new_obs": new_observations[tick],
        }

    @cached_property
    def _tables(self) -> tuple:
        buffer, lengths = self._buffer, self._lengths
        by_lane = buffer.steps_of(np.argsort(self._lane_of_episode, kind="stable"))
        ticks = np.arange(lengths.max())[:, None]
        live = ticks < lengths
        steps = by_lane[lengths.cumsum() - lengths + np.minimum(ticks, lengths - 1)]
        episodes = buffer.episode_of_step[steps]
        dones = live & (steps == buffer.last_steps[episodes])
        new_observations = buffer.observations[np.vstack([steps[1:], steps[:1]])]
        per_lane = buffer.actions[steps], buffer.rewards[steps] * live, dones, new_observations, episodes
        return live.sum(1).tolist(), dones.any(1).tolist(), *per_lane, buffer.episode_sums(buffer.rewards)
