"""The units in which the critic works, so that no offset or unit of the rewards changes what it learns."""

from typing import Any

import numpy as np

from sb3_risk.learning.state import Stateful
from sb3_risk.replay.ledger import Ledger, Moments, Replayed
from sb3_risk.rollouts.rows import select


class Frame(Stateful):
    """What is still to come after t steps is `usual`[t] + `unit`·z, and the critic predicts z.

    That is exact for any values. These are the replay's own: a line through the mean still to come, and how
    much episodes differ. Until a column has varied, its unit is not `measured`, and stands at 1.
    """

    saved = ("usual", "unit", "measured", "n_steps")

    def __init__(self) -> None:
        self.usual: Any = []
        self.unit: Any = 1.0
        self.measured: Any = False
        self.n_steps = 0

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.usual, self.unit, self.measured = map(np.array, (self.usual, self.unit, self.measured))

    def fit(self, ledger: Ledger) -> None:
        if len(ledger) < min(self.n_steps, ledger.capacity):
            # The critic was fitted in the units of a fuller buffer.
            return
        self.n_steps = len(ledger)
        elapsed, gains, dones = select((ledger.elapsed, ledger.gains, ledger.dones), slice(len(ledger)))
        visits = np.bincount(elapsed).clip(1)
        means = np.stack([np.bincount(elapsed, column) / visits for column in gains.T], axis=1)
        carries = ledger.reach(1) * (1 - np.bincount(elapsed, dones) / visits)[:, None]
        self.usual = np.zeros((len(visits) + 1, gains.shape[1]))
        if dones.any():
            # An episode that has outlasted all others has its last reward still to come.
            self.usual[-1] = gains[dones > 0].mean(0)
        for time in reversed(range(len(visits))):
            self.usual[time] = means[time] + carries[time] * self.usual[time + 1]
        # The critic would have to undo every kink, so only a line is kept, and whatever the first step adds.
        times = np.arange(len(self.usual))
        shapes, weights = np.stack([times**0, times / len(times), times == 0], axis=1), np.sqrt(visits)[:, None]
        self.usual = shapes @ np.linalg.lstsq(weights * shapes[:-1], weights * self.usual[:-1])[0]
        surprises = gains + ledger.reach(1) * (1 - dones[:, None]) * self.usual[elapsed + 1] - self.usual[elapsed]
        # Single steps give the unit until episodes differ.
        unit = np.maximum(_deviation(ledger.finished()), _deviation(surprises))
        varies = unit > 1e-12 * np.abs(self.usual).max(0)
        self.unit, self.measured = np.where(varies, unit, self.unit), self.measured | varies

    @property
    def horizon(self) -> int:
        """The length of the longest stored episode, as of the latest fit."""
        return max(0, len(self.usual) - 1)

    def context(self, moments: Moments) -> np.ndarray:
        """What only the critic sees: the time that has passed, how near the longest episode's end is, and any debt."""
        horizon, elapsed = self.horizon, moments.elapsed
        columns = 3 * elapsed / horizon - 1.5, 2 / np.maximum(horizon - elapsed, 1), moments.owed
        return np.stack(columns, axis=1, dtype=np.float32)

    def shifts(self, replayed: Replayed) -> np.ndarray:
        """The Bellman equation in these units is z = shift + carry·z′."""
        later = replayed.carry * self._usual(replayed.end)
        return (replayed.gains + later - self._usual(replayed.start)) / self.unit

    def totals(self, moments: Moments, ledger: Ledger) -> tuple[np.ndarray, np.ndarray]:
        """The episode's totals are the first of these plus the second times z."""
        reach = ledger.reach(moments.elapsed)
        return moments.so_far + reach * self._usual(moments), reach * self.unit

    def _usual(self, moments: Moments) -> np.ndarray:
        return self.usual.take(moments.elapsed, axis=0, mode="clip")


def _deviation(rows: np.ndarray) -> np.ndarray:
    """The mean absolute deviation of each column. Unlike the standard one, a few disasters do not decide it."""
    return np.abs(rows - rows.mean(0)).mean(0) if len(rows) else np.zeros(rows.shape[1])
