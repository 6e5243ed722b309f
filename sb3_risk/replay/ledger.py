"""What SB3's replay buffer lacks: where in its episode each step stood, and its real gains in float64."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_risk.outcomes import Outcome
from sb3_risk.rollouts.rows import Rows, each_array, select


class Moments(NamedTuple):
    """Some points in stored episodes. `so_far` has a column for the return, and then one for each outcome.

    `owed` is what `Debts` makes of the actions so far.
    """

    observations: Rows
    masks: np.ndarray | None
    elapsed: np.ndarray
    so_far: np.ndarray
    owed: Any = 0


class Replayed(NamedTuple):
    """Stretches of stored episodes. `gains` are discounted sums, and `carry` is γⁿ, or 0 if the episode ended."""

    start: Moments
    actions: np.ndarray
    gains: np.ndarray
    carry: np.ndarray
    end: Moments


class Ledger:
    """Columns beside a replay buffer's own. It is the buffer's `ledger`, and is pickled with it.

    Gains are rewards, and outcomes' increments with a cost's negated.
    A step's number is its row times the number of lanes, plus its lane.
    """

    def __init__(self, buffer: ReplayBuffer, gamma: float, outcomes: Sequence[Outcome], n_masks: int) -> None:
        self.buffer, self.capacity = buffer, buffer.buffer_size * buffer.n_envs
        #: Another model can use these steps only if it agrees on this.
        self.contents = {
            "gamma": gamma,
            "outcomes": list(map(str, outcomes)),
            "masks": n_masks,
            "n_envs": buffer.n_envs,
            "action_space": buffer.action_space,
        }
        #: The observation that followed the newest step. Models share a ledger and an env, and only one that holds
        #: this very object may carry on with the episode.
        self.left_at: Rows = None
        self._noted = 0
        self._discounts = np.array([gamma] + [1.0] * len(outcomes))
        self.elapsed = np.zeros(self.capacity, np.int32)
        #: Who played each step.
        self.members = np.zeros(self.capacity, np.int8)
        self.so_far, self.gains = np.zeros((2, self.capacity, 1 + len(outcomes)))
        #: Before and after each step. `Debts` fills it in.
        self.owed = np.zeros((self.capacity, 2), np.float32)
        both: Any = np.zeros((2, self.capacity, n_masks), bool) if n_masks else (None, None)
        self.masks, self.next_masks = both

    def __len__(self) -> int:
        return self.buffer.size() * self.buffer.n_envs

    @property
    def dones(self) -> np.ndarray:
        """A time limit ends an episode like anything else."""
        return self.buffer.dones.ravel()

    @property
    def actions(self) -> np.ndarray:
        return self.buffer.actions.reshape(self.capacity, -1)

    def reach(self, n_steps: Any) -> np.ndarray:
        """γⁿ for each column, along a new last axis. Only the return is discounted."""
        return self._discounts ** np.asarray(n_steps)[..., None]

    def note(self, before: Moments, members: np.ndarray, gains: np.ndarray, next_masks: np.ndarray | None) -> None:
        """The step that the buffer is about to be given."""
        if len(self) and self._next != self._noted:
            raise ValueError("Steps were added to the replay buffer by hand, so they lack their return so far")
        steps = slice(self._next, self._next + self.buffer.n_envs)
        self._noted = steps.stop % self.capacity
        self.elapsed[steps], self.so_far[steps], self.gains[steps] = before.elapsed, before.so_far, gains
        self.members[steps] = members
        if self.masks is not None:
            self.masks[steps], self.next_masks[steps] = before.masks, next_masks

    def at_ages(self, ages: np.ndarray) -> np.ndarray:
        """The numbers of the steps whose ages run from 0 for the newest to 1 for the oldest."""
        return (self._next - 1 - (ages * len(self)).astype(int)) % self.capacity

    def moments(self, steps: np.ndarray, normalizer: Any) -> Moments:
        observations = self._observations(self.buffer.observations, steps, normalizer)
        masks, elapsed, so_far, owed = select((self.masks, self.elapsed, self.so_far, self.owed), steps)
        return Moments(observations, masks, elapsed, so_far, owed[:, 0])

    def replay(self, steps: np.ndarray, n_steps: int, normalizer: Any) -> Replayed:
        """Up to `n_steps` from each of `steps`. A stretch stops where its episode ends or was cut off."""
        start, n_lanes = self.moments(steps, normalizer), self.buffer.n_envs
        ahead = np.arange(n_steps)
        stretches = (steps[:, None] + n_lanes * ahead) % self.capacity
        newer = ahead * n_lanes <= ((self._next - 1 - steps) % self.capacity)[:, None]
        within = np.logical_and.accumulate(newer & (self.elapsed[stretches] == start.elapsed[:, None] + ahead), 1)
        lengths = within.sum(1)
        gains = (within[..., None] * self.reach(ahead) * self.gains[stretches]).sum(1)
        last = stretches[np.arange(len(steps)), lengths - 1]
        observations = self._observations(self.buffer.next_observations, last, normalizer)
        so_far = start.so_far + self.reach(start.elapsed) * gains
        end = Moments(observations, select(self.next_masks, last), start.elapsed + lengths, so_far, self.owed[last, 1])
        return Replayed(start, self.actions[steps], gains, self.reach(lengths) * (1 - self.dones[last, None]), end)

    def latest_episodes(self, n_steps: int, finished: bool) -> np.ndarray:
        """The steps, in order, of each episode that has one of the newest `n_steps` and whose start is still stored."""
        n_lanes, n_stored = self.buffer.n_envs, self.buffer.size()
        n_new = min(n_steps // n_lanes, n_stored)
        oldest = (self._next - n_new * n_lanes + np.arange(n_lanes)) % self.capacity
        ages = np.arange(min(n_new + int(self.elapsed[oldest].max()), n_stored), 0, -1)
        steps = (self._next - ages * n_lanes + np.arange(n_lanes)[:, None]) % self.capacity
        whole = self.elapsed[steps] <= np.arange(len(ages))
        steps, is_new = steps[whole], np.broadcast_to(ages <= n_new, whole.shape)[whole]
        lengths = np.diff(np.flatnonzero(self.elapsed[steps] == 0), append=len(steps))
        lasts = lengths.cumsum() - 1
        return steps[(is_new[lasts] & (self.dones[steps[lasts]] >= finished)).repeat(lengths)]

    def starts(self) -> np.ndarray:
        """The first step of each stored episode, or the earliest steps that are left."""
        elapsed = self.elapsed[: len(self)]
        return np.flatnonzero(elapsed == elapsed.min())

    def recent_length(self) -> float:
        """The mean length of the episodes in the newest quarter of the steps."""
        elapsed = self.elapsed[self.at_ages(np.arange(len(self) // 4 + 1) / len(self))]
        return float(min(len(elapsed) / max(np.sum(elapsed == 0), 1e-9), elapsed.max() + 1))

    def finished(self) -> np.ndarray:
        """The totals of the finished episodes, newest first."""
        ends = np.flatnonzero(self.dones[: len(self)])
        ends = np.roll(ends, -ends.searchsorted(self._next))[::-1]
        return self.so_far[ends] + self.reach(self.elapsed[ends]) * self.gains[ends]

    @property
    def _next(self) -> int:
        return self.buffer.pos * self.buffer.n_envs

    def _observations(self, column: Rows, steps: np.ndarray, normalizer: Any) -> Rows:
        rows = each_array(lambda values: values.reshape(self.capacity, *values.shape[2:]).take(steps, axis=0), column)
        return rows if normalizer is None else normalizer.normalize_obs(rows)
