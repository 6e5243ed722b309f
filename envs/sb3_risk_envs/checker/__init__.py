"""Finds the mistakes in a `Dynamics` by playing it, on random streams of its own."""

from weakref import WeakValueDictionary

import numpy as np

from sb3_risk_envs.checker.episodes import check_episodes
from sb3_risk_envs.checker.independence import check_step_independence
from sb3_risk_envs.checks import check_count
from sb3_risk_envs.dynamics import Dynamics, State, take
from sb3_risk_envs.rules import Rules

#: How far into an episode the check on first use plays.
FIRST_STEPS = 256

# By id, and not on the object, which may be frozen, unhashable or pickled.
_first_steps_checked: WeakValueDictionary[int, Dynamics] = WeakValueDictionary()
_last_step_checked: WeakValueDictionary[int, Dynamics] = WeakValueDictionary()


def check_dynamics(dynamics: Dynamics, max_steps: int = 5000) -> None:
    """Play random actions, and raise a `ValueError` that names the first mistake and its fix.

    :param max_steps: how far into an episode to play, if the horizon is longer
    """
    check_count("max_steps", max_steps)
    check_episodes(Rules(dynamics), min(dynamics.horizon, max_steps))
    _first_steps_checked[id(dynamics)] = dynamics
    if dynamics.horizon <= max_steps:
        _last_step_checked[id(dynamics)] = dynamics


def check_first_steps_once(dynamics: Dynamics) -> None:
    if id(dynamics) not in _first_steps_checked:
        check_dynamics(dynamics, FIRST_STEPS)


def check_last_step_once(dynamics: Dynamics, state: State, lanes: np.ndarray) -> None:
    """A long episode's last step often has rules of its own. It is checked when `lanes` first get there."""
    if id(dynamics) not in _last_step_checked:
        check_step_independence(Rules(dynamics), take(state, lanes), np.random.default_rng(0))
        _last_step_checked[id(dynamics)] = dynamics
