"""Makes SB3's callbacks see what they would see under PPO, although episodes are played in bulk."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.batched_env import final_info
from sb3_risk.buffer import EpisodeBuffer
from sb3_risk.env_setup import share_an_env


class BatchProgressBar(ProgressBarCallback):
    """Follows `num_timesteps`, so it needs no call on each step."""

    def _on_step(self) -> bool:
        self.pbar.update(self.model.num_timesteps - self.model._num_timesteps_at_start - self.pbar.n)
        return True

    def _on_rollout_end(self) -> None:
        self._on_step()


def walk(callback: BaseCallback) -> Iterator[BaseCallback]:
    """`callback` and all that is nested in it."""
    yield callback
    children = callback.callbacks if isinstance(callback, CallbackList) else [getattr(callback, "callback", None)]
    for child in children:
        if isinstance(child, BaseCallback):
            yield from walk(child)


def watches_steps(callback: BaseCallback) -> bool:
    def is_idle(part: BaseCallback) -> bool:
        return type(part) in (CallbackList, BatchProgressBar) or (type(part) is ConvertCallback and not part.callback)

    return not all(map(is_idle, walk(callback)))


def check_separate_eval_envs(callback: BaseCallback, training_env: VecEnv) -> None:
    for part in walk(callback):
        eval_env = getattr(part, "eval_env", None)
        if isinstance(eval_env, VecEnv) and share_an_env(eval_env, training_env):
            raise ValueError(
                f"{type(part).__name__} was given the training env. Evaluating on it would splice two training "
                "episodes into one: give the callback an env of its own."
            )


def replay(
    buffer: EpisodeBuffer, final_observations: np.ndarray, n_envs: int, elapsed: float
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The batch as `n_envs` lanes would have played it: each step's number of live lanes, and its callback locals.

    Lane i plays episodes i, i + n_envs, … A lane with nothing left repeats its last step, with no reward and no end.
    """
    lane_of_episode = np.arange(buffer.n_episodes) % n_envs
    by_lane = buffer.steps_of(np.argsort(lane_of_episode, kind="stable"))
    lengths = np.bincount(lane_of_episode, buffer.episode_lengths, n_envs).astype(int)
    ticks = np.arange(lengths.max())[:, None]
    live = ticks < lengths
    steps = by_lane[lengths.cumsum() - lengths + np.minimum(ticks, lengths - 1)]
    episodes = buffer.episode_of_step[steps]
    dones = live & (steps == buffer.last_steps[episodes])
    new_observations = buffer.observations[np.vstack([steps[1:], steps[:1]])]
    totals = buffer.episode_sums(buffer.rewards)

    columns = (live.sum(1).tolist(), dones.any(1).tolist(), buffer.actions[steps], buffer.rewards[steps] * live, dones)
    for tick, (n_live, any_done, actions, rewards, done) in enumerate(zip(*columns, strict=True)):
        infos: list[dict[str, Any]] = [{} for _ in range(n_envs)]
        if any_done:
            for lane in np.flatnonzero(done):
                ended = episodes[tick, lane]
                infos[lane] = final_info(
                    final_observations[ended], totals[ended], buffer.episode_lengths[ended], elapsed
                )
        new_obs = new_observations[tick]
        yield n_live, {"actions": actions, "rewards": rewards, "dones": done, "infos": infos, "new_obs": new_obs}
