"""The one place where rewards are summed into a return."""

from typing import Any

import numpy as np


class Progress:
    """Each lane's elapsed steps and its discounted return so far, in float64.

    The arrays are replaced and never changed, so a caller may keep them.
    """

    def __init__(self, n_lanes: int, gamma: float = 1.0) -> None:
        self.gamma, self.elapsed, self.returns = gamma, np.zeros(n_lanes), np.zeros(n_lanes)

    def advance(self, rewards: Any) -> None:
        self.returns = self.returns + (rewards if self.gamma == 1 else self.gamma**self.elapsed * rewards)
        self.elapsed = self.elapsed + 1

    def restart(self, lanes: Any) -> None:
        """Begin new episodes in the lanes that the boolean mask selects."""
        self.elapsed, self.returns = np.where(lanes, 0, self.elapsed), np.where(lanes, 0, self.returns)

    def keep(self, lanes: np.ndarray) -> None:
        self.elapsed, self.returns = self.elapsed[lanes], self.returns[lanes]
