"""The guarded maze, after Luo et al. (2023)."""

import itertools

import gymnasium as gym
from gymnasium import spaces

SIZE = 6
START, GOAL, GUARD = (6, 1), (2, 6), (6, 5)
WALLS = {(2, 2), (2, 3), (2, 4), (2, 5), (3, 5), (4, 5), (5, 5)}
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
CELLS = list(itertools.product(range(1, SIZE + 1), repeat=2))


class GuardedMaze(gym.Env):
    """A step pays −1, and reaching the goal 10. One that ends on the guard pays −10, −1 or 8. The cell is observed.

    The short way passes the guard, with mean 2 and variance 64.8. The long way returns exactly 0.
    """

    horizon, first_state = 100, CELLS.index(START)
    observation_space = spaces.Discrete(len(CELLS))
    action_space = spaces.Discrete(len(MOVES))

    def __init__(self):
        #: As in Gymnasium's toy-text envs: [state][action] lists (probability, next state, reward, terminated).
        self.P = [[_outcomes(cell, move) for move in MOVES] for cell in CELLS]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.first_state, 0
        return self.state, {}

    def step(self, action):
        outcomes = self.P[self.state][int(action)]
        drawn = 0 if len(outcomes) == 1 else self.np_random.choice(len(outcomes), p=[row[0] for row in outcomes])
        _, self.state, reward, terminated = outcomes[drawn]
        self.time += 1
        return self.state, float(reward), terminated, self.time == self.horizon and not terminated, {}


def _outcomes(cell, move):
    target = (cell[0] + move[0], cell[1] + move[1])
    if target in WALLS or target not in CELLS:
        target = cell
    lottery = {GUARD: [(0.4, -10), (0.2, -1), (0.4, 8)], GOAL: [(1.0, 10)]}.get(target, [(1.0, -1)])
    return [(probability, CELLS.index(target), reward, target == GOAL) for probability, reward in lottery]
