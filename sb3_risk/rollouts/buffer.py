"""A rollout buffer that holds whole episodes."""

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_risk.rollouts.play import IDLE, Rows, Step, check_finite, select


class EpisodeBuffer(RolloutBuffer):
    """After `finish`, per-step arrays hold episode 0's steps in order, then episode 1's, and so on.

    Besides SB3's `observations`, `actions`, `rewards`, `log_probs` and `advantages`, there are per step
    `action_masks`, `episode_of_step`, `elapsed` and `return_so_far`, and per episode `episode_returns` (discounted
    by `gamma`, in float64), `episode_lengths`, `first_steps` and `last_steps`.
    """

    def reset(self) -> None:
        self._parts: list[tuple] = []
        #: (first episode, count) of each round that was played again, with the same luck, as the next round.
        self.twin_rounds: list[tuple[int, int]] = []
        self.pos, self.full, self.n_episodes = 0, False, 0

    def add_step(self, step: Step) -> None:
        """Store a step of the round in play, whose episodes are numbered from 0."""
        part: tuple = (step.episodes, step.observations, *step.choice, step.rewards)
        if len(step.episodes) > 1 and step.episodes.min() == IDLE:
            part = tuple(None if rows is None else select(rows, step.episodes != IDLE) for rows in part)
        elif step.episodes[0] == IDLE:
            return
        self._parts.append((part[0] + self.n_episodes if self.n_episodes else part[0], *part[1:]))
        self.pos += len(part[0])

    def end_round(self, n_episodes: int) -> None:
        self.n_episodes += n_episodes

    def finish(self) -> None:
        """Put the steps in episode order, check them, and sum the returns."""
        episodes, *columns = (_concatenate(parts) for parts in zip(*self._parts, strict=True))
        self._parts = []
        # NumPy sorts 16-bit integers by radix, in linear time.
        order = np.argsort(episodes.astype(np.min_scalar_type(self.n_episodes)), kind="stable")
        self.observations, self.actions, self.log_probs, self.action_masks, self.rewards = (
            _take(rows, order) for rows in columns
        )
        check_finite("observation", self.observations)
        check_finite("reward", self.rewards)

        self.episode_of_step = episodes[order]
        self.episode_lengths = np.bincount(episodes)
        self.last_steps = self.episode_lengths.cumsum() - 1
        self.first_steps = self.last_steps - self.episode_lengths + 1
        self.elapsed = np.arange(self.pos) - self.per_step(self.first_steps)
        discounted = self.rewards if self.gamma == 1 else self.rewards * self.gamma**self.elapsed
        self.episode_returns = self.episode_sums(discounted)
        before = np.append(0, discounted[:-1]).cumsum()
        self.return_so_far = before - self.per_step(before[self.first_steps])
        # Twins of unequal length have lost step with each other's luck.
        self.twin_rounds = [
            (first, count)
            for first, count in self.twin_rounds
            if np.array_equal(*self.episode_lengths[first : first + 2 * count].reshape(2, -1))
        ]
        self.buffer_size, self.full = self.pos, True

    @property
    def mean_length(self) -> float:
        return self.pos / self.n_episodes

    @property
    def twinned(self) -> bool:
        return bool(self.twin_rounds)

    def per_step(self, per_episode: np.ndarray) -> np.ndarray:
        return per_episode.repeat(self.episode_lengths)

    def episode_sums(self, per_step: np.ndarray) -> np.ndarray:
        return np.add.reduceat(per_step, self.first_steps, dtype=np.float64)

    def steps_of(self, episodes: np.ndarray) -> np.ndarray:
        """The steps of these episodes, one episode after another. Repeats are allowed."""
        lengths = self.episode_lengths[episodes]
        return np.arange(lengths.sum()) + (self.last_steps[episodes] + 1 - lengths.cumsum()).repeat(lengths)

    def generalized_advantages(self, utilities: np.ndarray, values: np.ndarray, gae_lambda: float) -> np.ndarray:
        """GAE (Schulman et al. 2016) for the game that pays each episode's utility on its last step."""
        following = np.append(values[1:], values[:1])
        following[self.last_steps] = utilities
        advantages = following - values
        # A_t = δ_t + λ·A_{t+1}, solved by doubling the reach on each pass.
        decay = np.full_like(advantages, gae_lambda)
        decay[self.last_steps] = 0
        reach = 1
        while decay.max() > 1e-7:
            advantages[:-reach] += decay[:-reach] * advantages[reach:]
            decay[:-reach] *= decay[reach:]
            reach *= 2
        return advantages

    def less_shared_luck(self, advantages: np.ndarray) -> np.ndarray:
        """Take out of each step's advantage what its twin's predicts.

        A twin's actions are independent of this step's, so it is a valid baseline. Unlike a critic it knows what the
        market is about to do, which is most of the noise once actions vary little.
        """
        advantages = advantages.copy()
        for first, count in self.twin_rounds:
            twins = advantages[self.first_steps[first] : self.last_steps[first + 2 * count - 1] + 1].reshape(2, -1)
            twins -= 2 * (twins[0] * twins[1]).sum() / (np.square(twins).sum() or 1) * twins[::-1]
        return advantages

    def tensors(self, rows: Rows, steps: np.ndarray | slice) -> Rows:
        if isinstance(rows, dict):
            return {key: self.tensors(values, steps) for key, values in rows.items()}
        return None if rows is None else th.from_numpy(_take(rows, steps)).to(self.device)

    def minibatches(self, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """One shuffled epoch. The last minibatch is filled up from the first, since a few stray steps are all noise."""
        size = min(batch_size, self.pos)
        return list(np.resize(rng.permutation(self.pos), (-(-self.pos // size), size)))


def chunks(n_steps: int, size: int = 2048) -> list[slice]:
    """A pass through a network in chunks stays in cache and bounds its memory."""
    return [slice(start, start + size) for start in range(0, n_steps, size)]


def _concatenate(parts: tuple[Rows, ...]) -> Rows:
    if isinstance(parts[0], dict):
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    return None if parts[0] is None else np.concatenate(parts)


def _take(rows: Rows, steps: np.ndarray | slice) -> Rows:
    if isinstance(rows, np.ndarray) and isinstance(steps, np.ndarray):
        return rows.take(steps, axis=0)  # several times faster than indexing, for short rows
    return None if rows is None else select(rows, steps)
