"""The one way in which the library steps a `Dynamics`."""

import numpy as np

from sb3_risk_envs.checker import check_first_steps_once, check_last_step_once
from sb3_risk_envs.dynamics import Dynamics, put, take
from sb3_risk_envs.rules import Rules


class Lanes:
    """Episodes of `dynamics` in progress, one to a lane. Every array that it returns is the caller's to keep."""

    def __init__(self, dynamics: Dynamics, n_lanes: int, rng: np.random.Generator) -> None:
        self.dynamics, self.rng, self._rules = dynamics, rng, Rules(dynamics)
        check_first_steps_once(dynamics)
        self.state = self._rules.start(n_lanes, rng)
        #: The steps that each lane's episode has taken.
        self.elapsed = np.zeros(n_lanes, int)

    def observe(self) -> np.ndarray:
        return self._rules.observe(self.state)

    def action_masks(self, only: np.ndarray | None = None) -> np.ndarray:
        """For dynamics with a method `action_masks(state)`. Leave ended episodes out, by the boolean mask `only`."""
        return self._rules.action_masks(self.state if only is None else take(self.state, only))

    def step(self, actions: np.ndarray, only: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's reward in float64, and whether its episode ended.

        :param only: a boolean mask of the lanes to step. The actions and the results have a row for each of those.
        """
        state, elapsed = (self.state, self.elapsed) if only is None else (take(self.state, only), self.elapsed[only])
        is_last = elapsed >= self.dynamics.horizon - 1
        any_last = np.count_nonzero(is_last)
        if any_last:
            check_last_step_once(self.dynamics, state, is_last)
        rewards, dones = self._rules.step(state, actions, self.rng)
        if any_last and not dones[is_last].all():
            raise self._rules.overrun()
        if only is not None:
            put(self.state, only, state)
        self.elapsed += 1 if only is None else only
        return rewards, dones

    def keep(self, lanes: np.ndarray) -> None:
        """Drop all other lanes."""
        self.state, self.elapsed = take(self.state, lanes), self.elapsed[lanes]

    def restart(self, lanes: np.ndarray) -> None:
        """Begin new episodes in the lanes that the boolean mask selects."""
        if n_lanes := int(np.count_nonzero(lanes)):
            put(self.state, lanes, self._rules.start(n_lanes, self.rng))
            self.elapsed[lanes] = 0
