"""Finds what earlier actions have left owing where no observation shows it, and keeps count of it for the critic.

Each value is learned from the next step's, so a hidden consequence would be charged to every episode alike.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.special import chdtri

from sb3_risk.learning.state import Stateful
from sb3_risk.replay.ledger import Ledger

#: This many of an episode's first steps are each tested alone. One further test is of all its steps together.
N_TIMES = 64
#: How often pure noise passes one test. That costs the critic an idle input, where a miss can reverse a preference.
FALSE_ALARMS = 1e-4
#: A review reads only the episodes that ended within this many steps.
MOST_STEPS = 16_384


class Debts(Stateful):
    """If the critic sees the whole state, an action predicts none of its later surprises, whoever plays on
    (Harutyunyan et al. 2016). What it does predict is added to `effects`, whose running sum the critic is shown.

    `effects` has a column for each part of the action, a row for each early time, and a last row for any time.
    """

    saved = ("effects", "unit")

    def __init__(self) -> None:
        self.effects: Any = []
        self.unit = 1.0

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.effects = np.array(self.effects)

    def begin(self, ledger: Ledger) -> None:
        """The stored steps may have been another model's."""
        self._evidence: Any = 0
        self._n_unread = 0
        ledger.owed[: len(ledger)] = 0
        self._count(ledger, len(ledger))

    def add(self, ledger: Ledger, n_new_steps: int) -> None:
        self._n_unread += n_new_steps
        self._count(ledger, n_new_steps)

    def review(self, ledger: Ledger, surprises_at: Callable[[np.ndarray], np.ndarray]) -> None:
        """Test the episodes that have ended since the last review, which the critic has hardly been fitted to."""
        steps = ledger.latest_episodes(min(self._n_unread, MOST_STEPS), finished=True)
        # Episodes are compared with each other, so a few must wait for more.
        if np.sum(ledger.elapsed[steps] == 0) < 2:
            return
        self._n_unread = 0
        self._evidence += _evidence(ledger.elapsed[steps], _vectors(ledger, steps), surprises_at(steps))
        sums, variances, sizes = self._evidence
        scores = (sums**2 / (variances + 1e-30)).mean(1)
        # The parts of a one-hot action sum to 1.
        freedom = max(1, sums.shape[1] - isinstance(ledger.buffer.action_space, spaces.Discrete))
        if scores[row := scores.argmax()] > chdtri(freedom, FALSE_ALARMS) / freedom:
            self.effects = self.effects if len(self.effects) else np.zeros_like(sums)
            self.effects[row] += sums[row] / (sizes[row] + 1)
            self._evidence, self.unit = 0, math.sqrt(np.square(self._owed(ledger, steps)).mean()) or 1.0
            self._count(ledger, len(ledger))

    def _count(self, ledger: Ledger, n_steps: int) -> None:
        if len(self.effects) and n_steps:
            steps = ledger.latest_episodes(n_steps, finished=False)
            ledger.owed[steps] = (self._owed(ledger, steps) / self.unit).clip(-10, 10)

    def _owed(self, ledger: Ledger, steps: np.ndarray) -> np.ndarray:
        """Before and after each step of these episodes."""
        elapsed = ledger.elapsed[steps]
        effects = self.effects[-1] + self.effects[elapsed.clip(max=N_TIMES)] * (elapsed < N_TIMES)[:, None]
        added = (effects * _vectors(ledger, steps)).sum(1)
        before = added.cumsum() - added
        before -= before[np.arange(len(steps)) - elapsed]
        return np.stack([before, before + added], axis=1)


def _vectors(ledger: Ledger, steps: np.ndarray) -> np.ndarray:
    """Each step's action as a vector, which for a choice is one-hot."""
    space, actions = ledger.buffer.action_space, ledger.actions[steps]
    return (actions == np.arange(space.n) if isinstance(space, spaces.Discrete) else actions).astype(float)


def _evidence(elapsed: np.ndarray, actions: np.ndarray, surprises: np.ndarray) -> np.ndarray:
    """For the regression of later surprises on the action: Σxy, its variance and Σx². Each is shaped as `effects`."""
    firsts, totals = np.flatnonzero(elapsed == 0), surprises.cumsum()
    lengths = np.diff(firsts, append=len(elapsed))
    later = totals[firsts + lengths - 1].repeat(lengths) - totals
    both = np.column_stack([actions, later])
    both -= (_sums_by_time(elapsed, both) / np.bincount(elapsed)[:, None])[elapsed]
    products, squares = both[:, :-1] * both[:, -1:], both[:, :-1] ** 2
    evidence = np.zeros((3, N_TIMES + 1, actions.shape[1]))
    for row, terms in zip(evidence, (products, products**2, squares), strict=True):
        early = _sums_by_time(elapsed, terms)[:N_TIMES]
        row[: len(early)], row[-1] = early, terms.sum(0)
    # The steps of one episode are not independent.
    evidence[1, -1] = (np.add.reduceat(products, firsts) ** 2).sum(0)
    return evidence


def _sums_by_time(elapsed: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(elapsed, column) for column in columns.T], axis=1)
