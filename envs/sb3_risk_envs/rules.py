"""Calls the methods of a `Dynamics`, and takes nothing that they return on trust."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_risk_envs.checks import check_count
from sb3_risk_envs.dynamics import MAX_HORIZON, Dynamics, State, choices, count_lanes

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Rules:
    """The methods of `dynamics`, with every array checked for its shape and copied on its way in or out.

    So a rule may change its actions, return an array of its state, or put one array under two keys, without
    touching anything that a caller has kept.
    """

    def __init__(self, dynamics: Dynamics) -> None:
        if not isinstance(dynamics, Dynamics):
            raise TypeError(f"Expected an instance of a subclass of Dynamics, got {dynamics!r}")
        self.dynamics, self.name = dynamics, type(dynamics).__name__
        if not hasattr(dynamics, "horizon"):
            raise self.mistake("horizon", "is missing. Set it to the most steps that an episode can take.")
        check_count(f"{self.name}.horizon", dynamics.horizon, at_most=MAX_HORIZON)
        self.observation_space, self.action_space = self._space("observation_space"), self._space("action_space")
        dtype = self.observation_space.dtype
        self._observation_dtype = np.float32 if dtype.kind == "f" else dtype
        self.masked = hasattr(dynamics, "action_masks")
        if self.masked and isinstance(self.action_space, spaces.Box):
            raise self.mistake("action_masks", "cannot mask a Box. Remove it, or use a discrete action space.")

    def start(self, n_lanes: int, rng: np.random.Generator) -> State:
        state = self.dynamics.start(n_lanes, rng)
        if not isinstance(state, dict) or not state:
            raise self.mistake("start", f"must return a dict of one or more arrays, got {state!r}")
        return {
            name: self._copy("start", f"state[{name!r}]", values, (n_lanes, *np.shape(values)[1:]))
            for name, values in state.items()
        }

    def step(self, state: State, actions: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        before = state.copy()
        result = self.dynamics.step(state, np.array(actions), rng)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self.mistake("step", "must change `state` in place, and return just the pair (rewards, dones).")
        if state.keys() != before.keys():
            changed = list(state.keys() ^ before.keys())
            raise self.mistake("step", f"added or removed {changed}. Create every entry of the state in start.")
        for name, values in before.items():
            if state[name] is not values:
                state[name] = self._copy("step", f"state[{name!r}]", state[name], values.shape)
        rewards = self._copy("step", "rewards", result[0], (len(actions),), np.float64)
        dones = self._copy("step", "dones", result[1], (len(actions),))
        if dones.dtype != bool:
            raise self.mistake("step", f"gave dones of dtype {dones.dtype}. They must be bool: use .astype(bool).")
        return rewards, dones

    def observe(self, state: State) -> np.ndarray:
        shape = (count_lanes(state), *self.observation_space.shape)
        return self._copy("observe", "observations", self.dynamics.observe(state), shape, self._observation_dtype)

    def action_masks(self, state: State) -> np.ndarray:
        _, counts = choices(self.action_space)
        given = self.dynamics.action_masks(state)  # type: ignore[attr-defined]
        masks = self._copy("action_masks", "masks", given, (count_lanes(state), int(counts.sum())))
        if masks.dtype != bool:
            raise self.mistake("action_masks", f"gave dtype {masks.dtype}. Masks must be bool, True where allowed.")
        if not np.logical_or.reduceat(masks, counts.cumsum() - counts, axis=1).all():
            raise self.mistake("action_masks", "forbids every action in a lane. Allow one, or end the episode.")
        return masks

    def mistake(self, member: str, what: str) -> ValueError:
        return ValueError(f"{self.name}.{member} {what}")

    def overrun(self) -> ValueError:
        return self.mistake(
            "step",
            f"let an episode outlast horizon={self.dynamics.horizon}. Count the steps in `state`, and "
            'include `state["time"] >= self.horizon` in dones.',
        )

    def _space(self, name: str) -> Any:
        space = getattr(self.dynamics, name)
        if not isinstance(space, ARRAY_SPACES):
            kinds = "Box, Discrete, MultiDiscrete or MultiBinary"
            raise self.mistake(name, f"must be a {kinds}, as a class attribute or a @property, got {space!r}")
        return space

    def _copy(self, method: str, what: str, values: Any, shape: tuple[int, ...], dtype: Any = None) -> np.ndarray:
        try:
            array = np.array(values, dtype)
        except (TypeError, ValueError) as error:
            raise self.mistake(method, f"must give {what} as one array of numbers, of shape {shape}.") from error
        if array.shape != shape:
            got = f"shape {array.shape}" if array.ndim else f"the scalar {values!r}"
            raise self.mistake(method, f"gave {got} for {what}. Give an array of shape {shape}: one row per lane.")
        if array.dtype.kind in "OV":
            raise self.mistake(method, f"gave dtype {array.dtype} for {what}. Give an array of numbers.")
        return array
