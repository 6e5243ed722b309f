"""The one way in which the library steps a `Dynamics`."""

import numpy as np

from sb3_risk_envs.dynamics import Dynamics, put, take


class Lanes:
    """Episodes of `dynamics` in progress, one to a lane.

    Arrays are copied on their way in and out. So a rule may change its actions, or return an array of its state,
    without touching anything that a caller has kept.
    """

    def __init__(self, dynamics: Dynamics, n_lanes: int, rng: np.random.Generator) -> None:
        self.dynamics, self.rng = dynamics, rng
        self.state = dynamics.start(n_lanes, rng)

    def observe(self) -> np.ndarray:
        return np.array(self.dynamics.observe(self.state), np.float32)

    def action_masks(self) -> np.ndarray:
        """Only for dynamics that have a method `action_masks(state)`."""
        return np.array(self.dynamics.action_masks(self.state), bool)  # type: ignore[attr-defined]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's reward in float64, and whether its episode ended."""
        rewards, dones = self.dynamics.step(self.state, np.array(actions), self.rng)
        return np.array(rewards, np.float64), np.array(dones)

    def keep(self, lanes: np.ndarray) -> None:
        """Drop all other lanes."""
        self.state = take(self.state, lanes)

    def restart(self, lanes: np.ndarray) -> None:
        """Begin new episodes in the lanes that the boolean mask selects."""
        if lanes.any():
            put(self.state, lanes, self.dynamics.start(int(lanes.sum()), self.rng))
