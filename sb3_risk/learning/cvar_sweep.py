"""A search over CVaR's local optima.

CVaR is the best of b + E[min(R − b, 0)] / α over the level b, and its gradient holds b at the α-quantile. Where returns
tie, that quantile sticks at any common return, so each is a local optimum. The sweep therefore lowers b by hand through
all the levels that could be best, and goes back to the policy that scored highest.
"""

from collections.abc import Callable

import numpy as np
from torch import nn

from sb3_risk.measures import CVaR, MeanCVaR, RiskMeasure

NEUTRAL_PART = 0.15
N_CANDIDATES = 16


def needs_sweep(measure: RiskMeasure) -> bool:
    return isinstance(measure, CVaR | MeanCVaR) and measure.alpha < 1


def swept_influence(measure: CVaR | MeanCVaR, returns: np.ndarray, best_mean: float, progress: float) -> np.ndarray:
    """The measure's influence, with b where the sweep has it in place of the quantile."""
    if progress <= NEUTRAL_PART:
        return returns - returns.mean()
    # The best b is at least the best CVaR. Its policy's mean is at least α·CVaR + (1 − α)·b, which caps it.
    lowest = CVaR(measure.alpha)(returns)
    highest = (best_mean - measure.alpha * lowest) / (1 - measure.alpha)
    level = np.interp(progress, [NEUTRAL_PART, 1], [highest, lowest])
    influence = measure.influence(np.append(returns, level), weights=np.append(np.zeros_like(returns), 1))
    return influence[:-1] - influence[-1]


class Candidates:
    """The networks at the end of each stretch of the sweep, with the returns played during it."""

    def __init__(self) -> None:
        self._returns: dict[int, list[np.ndarray]] = {}
        self._states: dict[int, list[dict]] = {}

    def __len__(self) -> int:
        return len(self._states)

    def record(self, progress: float, returns: np.ndarray, networks: list[nn.Module]) -> None:
        if progress > NEUTRAL_PART:
            stretch = int(np.interp(progress, [NEUTRAL_PART, 1], [0, N_CANDIDATES - 1e-9]))
            self._returns.setdefault(stretch, []).append(returns)
            self._states[stretch] = [
                {name: value.clone() for name, value in network.state_dict().items()} for network in networks
            ]

    def restore_best(self, score: Callable[[np.ndarray], float], networks: list[nn.Module]) -> None:
        # Reversed, so that the most trained candidate wins a tie.
        best = max(reversed(self._returns), key=lambda stretch: score(np.concatenate(self._returns[stretch])))
        for network, state in zip(networks, self._states[best], strict=True):
            network.load_state_dict(state)
        self._returns.clear()
        self._states.clear()
