"""Brings risk aversion in gradually, so that a policy finds what bold play pays before it learns to be careful.

Most measures are blended in. CVaR is the best of b + E[min(R − b, 0)] / α over the level b, and its gradient holds b
at the α-quantile. Where returns tie, that quantile sticks at any common return, so each is a local optimum. For CVaR
the warm-up therefore sweeps b down through all the levels that could be best, and goes back to the best policy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from sb3_risk.learning.settings import BLEND_SHARE, N_CANDIDATES, NEUTRAL_PART, SWEEP_SHARE
from sb3_risk.learning.state import Averages, Stateful
from sb3_risk.measures import CVaR, Mean, MeanCVaR, RiskMeasure


def needs_sweep(measure: RiskMeasure) -> bool:
    return isinstance(measure, CVaR | MeanCVaR) and measure.alpha < 1


class Candidate(NamedTuple):
    """The networks at the end of a stretch of the sweep, with the returns played during it."""

    stretch: int
    returns: list[np.ndarray]
    states: list[dict]


class WarmUp(Stateful):
    """`progress` runs from 0 to 1 within one call of `learn`, however short. Later calls go on from there."""

    saved = ("progress", "best_mean", "averages")

    def __init__(self) -> None:
        self.progress, self.averages = 0.0, Averages()
        self.best_mean: float | None = None
        self._candidates: list[Candidate] = []

    def begin(self, measures: Sequence[RiskMeasure], share: float | None, afresh: bool) -> None:
        """`measures` are the objective and then those of the limits. `share` is how much of the run to take."""
        risk = measures[0]
        self.sweeps, self._blends = any(map(needs_sweep, measures)), not needs_sweep(risk)
        self._share = (SWEEP_SHARE if self.sweeps else BLEND_SHARE) if share is None else share
        if afresh:
            self.progress, self.best_mean, self._candidates = 0.0, None, []
        neutral = risk == Mean() or getattr(risk, "risk_aversion", None) == 0
        if self._share == 0 or (neutral and not self.sweeps):
            self.progress = 1.0

    def advance(self, returns: np.ndarray, share_of_run: float) -> None:
        if self.progress < 1:
            self.progress = min(1.0, self.progress + share_of_run / self._share + 1e-12)
            mean = self.averages.mean("return", returns.mean(), rate=0.3)
            self.best_mean = mean if self.best_mean is None else max(mean, self.best_mean)

    def influence(self, measure: Any, returns: np.ndarray) -> np.ndarray:
        """The measure's influence or, during the sweep, that with b where the sweep has it."""
        if self.progress == 1 or not needs_sweep(measure):
            return measure.influence(returns)
        if self.progress <= NEUTRAL_PART:
            return returns - returns.mean()
        # The best b is at least the best CVaR. Its policy's mean is at least α·CVaR + (1 − α)·b, which caps it.
        lowest = CVaR(measure.alpha)(returns)
        highest = (self.best_mean - measure.alpha * lowest) / (1 - measure.alpha)
        level = np.interp(self.progress, [NEUTRAL_PART, 1], [highest, lowest])
        influence = measure.influence(np.append(returns, level), weights=np.append(np.zeros_like(returns), 1))
        return influence[:-1] - influence[-1]

    def blend(self, utilities: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """A mix of the utilities and the plain returns, brought to one scale."""
        if self.progress == 1 or not self._blends:
            return utilities
        surprises = returns - self.averages["return"][0]
        variances = (
            self.averages.mean("unblended", utilities.var(), 0.1),
            self.averages.mean("surprise", surprises.var(), 0.1),
        )
        gain = math.sqrt(variances[0] / variances[1]) if all(variances) else 1.0
        return self.progress * utilities + (1 - self.progress) * gain * surprises

    def follow_sweep(
        self, returns: np.ndarray, networks: list[nn.Module], score: Callable[[np.ndarray], float]
    ) -> bool:
        """Note the networks after an update. At the sweep's end, go back to the best of them and return True."""
        if not self.sweeps or self.progress <= NEUTRAL_PART or (self.progress == 1 and not self._candidates):
            return False

        def best() -> Candidate:
            # Reversed, so that the most trained candidate wins a tie.
            return max(reversed(self._candidates), key=lambda candidate: score(np.concatenate(candidate.returns)))

        stretch, earlier = int(np.interp(self.progress, [NEUTRAL_PART, 1], [0, N_CANDIDATES - 1e-9])), []
        if self._candidates and self._candidates[-1].stretch == stretch:
            earlier = self._candidates.pop().returns
        elif self._candidates:
            self._candidates = [best()]
        states = [{name: value.clone() for name, value in network.state_dict().items()} for network in networks]
        self._candidates.append(Candidate(stretch, [*earlier, returns], states))
        if self.progress == 1:
            for network, state in zip(networks, best().states, strict=True):
                # Going back to earlier weights does not bring their action noise back.
                network.load_state_dict({name: state[name] for name in state if name != "log_std"}, strict=False)
            self._candidates = []
        return self.progress == 1
