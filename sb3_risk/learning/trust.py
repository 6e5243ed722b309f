"""Tests whether the critic's error could reverse a preference, as it does where state is hidden."""

import numpy as np

from sb3_risk.learning.settings import DOUBT, TRUST_MEMORY
from sb3_risk.learning.state import Stateful


class Trust(Stateful):
    """Where the critic is right, the gap between the Monte Carlo and the bootstrapped advantage is noise that no
    action predicts. Where it is not, gap × action × input has a mean. Evidence is kept for each octave of time.
    """

    saved = ("sums", "variances")

    def __init__(self) -> None:
        self.sums: list = []
        self.variances: list = []

    def doubt(self, gaps: np.ndarray, deviations: np.ndarray, inputs: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
        """For each step, the share of its gap to put back: the James-Stein shrinkage of that mean.

        :param deviations: how each action differed from what the policy was expected to do
        :param inputs: features of each step's state
        """
        octaves = np.frexp(elapsed + 1)[1] - 1
        terms, weights = deviations * gaps[:, None], np.zeros(octaves.max() + 1, np.float32)
        for octave in range(len(weights)):
            if octave == len(self.sums):
                self.sums.append(0.0)
                self.variances.append(0.0)
            steps = np.flatnonzero(octaves == octave)
            left, right = terms.take(steps, axis=0).T, inputs.take(steps, axis=0)
            sums = TRUST_MEMORY * np.array(self.sums[octave]) + left @ right
            variances = TRUST_MEMORY**2 * np.array(self.variances[octave]) + left**2 @ right**2
            self.sums[octave], self.variances[octave] = sums.tolist(), variances.tolist()
            weights[octave] = 1 - DOUBT / max(DOUBT, np.mean(sums**2 / (variances + 1e-30)))
        return weights[octaves]
