"""A finite problem, given by tables. `ArrayEnv(problem)` is its `gym.Env`, and `Solver(problem)` solves it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gymnasium import spaces

from sb3_risk_envs import Dynamics

END = -1


@dataclass(eq=False)
class FiniteProblem(Dynamics):
    """Each step draws an outcome, which names a reward and the next state, or `END`. So does the horizon end it.

    The three tables are indexed [time, state, action, outcome]. Leave out the first axis if time changes nothing.
    The observation is the state's label as a one-hot vector, the steps taken, and the return so far: just what
    `ObserveProgress` makes of a `Discrete` one.

    :param rewards: whole numbers of `unit`
    :param labels: what is seen of each state; by default its number. States that share a label hide their difference.
    :param offset: a constant that is added to each episode's last reward
    """

    probabilities: np.ndarray
    successors: np.ndarray
    rewards: np.ndarray
    horizon: int
    first_state: int = 0
    labels: np.ndarray | None = None
    unit: float = 1.0
    offset: float = 0.0

    def __post_init__(self):
        tables = [np.asarray(table) for table in (self.probabilities, self.successors, self.rewards)]
        shape = np.broadcast_shapes((self.horizon, 1, 1, 1), *(table.shape for table in tables))
        self.probabilities, self.successors, self.rewards = (np.broadcast_to(table, shape) for table in tables)
        _, self.n_states, self.n_actions, _ = shape
        self.labels = np.arange(self.n_states) if self.labels is None else np.asarray(self.labels)
        if (self.probabilities < 0).any() or not np.allclose(self.probabilities.sum(-1), 1):
            raise ValueError("The probabilities of an action's outcomes must be non-negative and sum to 1")
        if not np.issubdtype(self.rewards.dtype, np.integer):
            raise ValueError("rewards must be integers. Give their size as unit.")

    @classmethod
    def from_transitions(cls, transitions, horizon, first_state):
        """From Gymnasium's toy-text form: [state][action] lists (probability, next state, reward, terminated)."""
        n_states, n_actions = len(transitions), len(transitions[0])
        outcomes = {(state, action): transitions[state][action] for state, action in np.ndindex(n_states, n_actions)}
        table = np.zeros((n_states, n_actions, max(map(len, outcomes.values())), 4))
        for choice, rows in outcomes.items():
            table[choice][: len(rows)] = rows
        probabilities, successors, rewards, terminated = np.moveaxis(table, -1, 0)
        if (rewards % 1).any():
            raise ValueError("rewards must be whole numbers")
        successors = np.where(terminated, END, successors)
        return cls(probabilities, successors.astype(int), rewards.astype(int), horizon, first_state)

    @cached_property
    def observation_space(self):
        return spaces.Box(-1e12, 1e12, (self.labels.max() + 3,), np.float32)

    @cached_property
    def action_space(self):
        return spaces.Discrete(self.n_actions)

    @cached_property
    def _thresholds(self):
        cumulative = self.probabilities.cumsum(-1)
        return cumulative / cumulative[..., -1:]

    def start(self, n_lanes, rng):
        time, total = np.zeros((2, n_lanes), int)
        return {"time": time, "state": np.full(n_lanes, self.first_state), "total": total}

    def step(self, state, actions, rng):
        choice = (state["time"], state["state"], actions)
        outcome = (*choice, (rng.random((len(actions), 1)) < self._thresholds[choice]).argmax(1))
        rewards, successors = self.rewards[outcome], self.successors[outcome]
        state["time"] = state["time"] + 1
        state["state"] = np.where(successors == END, state["state"], successors)
        state["total"] = state["total"] + rewards
        ended = (successors == END) | (state["time"] == self.horizon)
        return self.unit * rewards + self.offset * ended, ended

    def observe(self, state):
        n_lanes = len(state["state"])
        rows = np.zeros((n_lanes, *self.observation_space.shape), np.float32)
        rows[np.arange(n_lanes), self.labels[state["state"]]] = 1
        rows[:, -2], rows[:, -1] = state["time"], self.unit * state["total"]
        return rows
