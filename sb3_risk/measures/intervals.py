"""How sure a sample makes us of a measure. Limits and reports share these intervals."""

import bisect
import math
from functools import partial

import numpy as np

from sb3_risk.measures.base import RiskMeasure
from sb3_risk.measures.tail import VaR
from sb3_risk.printing import RELATIVE_ROUNDING

CONFIDENCE = 0.95
NO_INTERVAL = (-math.inf, math.inf)
FEWEST_EPISODES = 30
FEWEST_TAIL_EPISODES = 10


def interval(measure: RiskMeasure, returns: np.ndarray, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """A confidence interval, or `NO_INTERVAL` if the episodes are too few or show none of the measure's noise."""
    if len(returns) < episodes_needed(measure):
        return NO_INTERVAL
    low, high = (plausible_extreme(measure, returns, side, confidence) for side in (-1, 1))
    # Only a quantile is safe from a loss too rare to have been seen, so only its interval can be a point.
    is_point = math.isclose(low, high, rel_tol=RELATIVE_ROUNDING)
    return NO_INTERVAL if is_point and not isinstance(measure, VaR) else (low, high)


def plausible_extreme(
    measure: RiskMeasure, returns: np.ndarray, side: int, confidence: float = CONFIDENCE, n_fixed: int = 0
) -> float:
    """The lowest (`side` −1) or highest (+1) value of the measure that the sample supports.

    VaR's is an order statistic. Any other is by empirical likelihood: the measure under the most extreme reweighting
    of the episodes that a likelihood-ratio test accepts. The `n_fixed` most opposed to it keep their weight.
    """
    from scipy import stats

    ordered = np.sort(returns)
    if isinstance(measure, VaR):
        below, above = stats.binom.interval(confidence, len(ordered), measure.alpha)
        return float(np.r_[-np.inf, ordered, np.inf][int(below if side < 0 else above + 1)])
    # The next episode may lie beyond all of these. Allowing for one keeps the coverage under rare or heavy losses.
    beyond = [edge[0] + (edge[0] - edge[1:]).mean() for edge in (ordered[:11], ordered[::-1][:11])]
    sample = max([ordered, *(np.append(ordered, extra) for extra in beyond)], key=lambda each: side * measure(each))
    deviance, extreme = stats.chi2.ppf(confidence, 1), side * measure(sample)
    # The second direction serves a quantile in a user's measure, which moves with the weights but has no gradient.
    for direction in (partial(measure.influence, sample), lambda weights: sample > measure(sample, weights)):
        weights = None
        for _ in range(2):
            weights = _tilted(side * direction(weights), deviance, n_fixed)
            extreme = max(extreme, side * measure(sample, weights))
    return side * extreme


def _tilted(gains: np.ndarray, deviance: float, n_fixed: int) -> np.ndarray:
    """The weights w, with mean 1, that maximise w·gains subject to −2Σ ln w = `deviance`."""
    from scipy.optimize import brentq

    weights, free = np.ones(len(gains)), np.argpartition(gains, n_fixed)[n_fixed:]
    shortfalls = gains.max() - gains[free]

    def tilt(log_strength: float) -> np.ndarray:
        unscaled = 1 / (1 + math.exp(log_strength) / shortfalls.max() * shortfalls)
        return unscaled / unscaled.mean()

    if 0 < shortfalls.max() < np.inf:
        weights[free] = tilt(brentq(lambda each: -2 * np.log(tilt(each)).sum() - deviance, -15, 40, xtol=1e-4))
    return weights


def episodes_needed(measure: RiskMeasure) -> int:
    """The smallest sample that shows the measure's tail.

    A user's measure need not declare its tail, so it is probed: five episodes must not carry over half of its weight.
    """
    declared = max(FEWEST_EPISODES, FEWEST_TAIL_EPISODES * measure.min_episodes)
    # So small a gap leaves only the part of the measure that is free of units.
    gap = 1e-9
    worst, best = measure([0.0]), measure([gap])
    if not math.isclose(abs(best - worst), gap, rel_tol=1e-3):
        return declared

    def is_enough(n_episodes: int) -> bool:
        few = [FEWEST_TAIL_EPISODES / 2, n_episodes - FEWEST_TAIL_EPISODES / 2]
        moved = max(abs(measure([0.0, gap], few) - best), abs(measure([gap, 0.0], few) - worst))
        return moved <= gap / 2 * (1 + 1e-9)

    return declared if is_enough(declared) else bisect.bisect_left(range(10**9), True, declared, key=is_enough)


def unseen_loss(n_episodes: int, confidence: float = CONFIDENCE) -> str:
    """The sentence that goes with every interval: none can allow for a loss that the sample never met."""
    frequency = 1 - (1 - confidence) ** (1 / n_episodes)
    percent = np.format_float_positional(100 * frequency, precision=2, fractional=False, trim="-")
    return f"The sample cannot rule out a loss worse than any seen in up to {percent}% of episodes."
