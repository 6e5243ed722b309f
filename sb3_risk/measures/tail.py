"""Measures built on quantiles. `alpha` is always the worst fraction of returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch as th

from sb3_risk.measures.base import RiskMeasure
from sb3_risk_envs.checks import check_number

# Above the rounding error of a running sum of probabilities, and below any episode's probability.
ROUNDING = 1e-10


@dataclass(frozen=True)
class TailMeasure(RiskMeasure):
    alpha: float = 0.05

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, above=0, at_most=1)

    @property
    def min_episodes(self) -> int:
        return max(2, math.ceil(1 / self.alpha - ROUNDING))


class CVaR(TailMeasure):
    """The mean of the worst fraction α of returns: q + E[min(R − q, 0)] / α, with q the α-quantile."""

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        return _tail_sum(returns, weights, self.alpha) / self.alpha


class VaR(TailMeasure):
    """The α-quantile of returns: the least r with P(R ≤ r) ≥ α. It is a return, not a loss, so higher is better."""

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        # A sample's quantile is a step function of the weights. The gradient is that of the mean of nearby quantiles.
        half_width = max(min(self.alpha, 1 - self.alpha) / 2, 1e-3 * self.alpha)
        low, high = self.alpha - half_width, min(self.alpha + half_width, 1)
        smooth = (_tail_sum(returns, weights, high) - _tail_sum(returns, weights, low)) / (high - low)
        return _quantile(returns, weights, self.alpha * (1 - ROUNDING)) + (smooth - smooth.detach())


@dataclass(frozen=True)
class MeanCVaR(TailMeasure):
    """(1 − weight)·E[R] + weight·CVaR(α)."""

    weight: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("weight", self.weight, at_least=0, at_most=1)

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        return (1 - self.weight) * (weights @ returns) + self.weight * CVaR(self.alpha).evaluate(returns, weights)


@dataclass(frozen=True)
class Spectral(RiskMeasure):
    """∫ quantile(p) dg(p), where `distortion` g(p) is the weight given to the worst fraction p of returns.

    g maps a tensor to a tensor and rises from g(0) = 0 to g(1) = 1. A concave g is risk-averse and coherent.

    >>> Spectral(lambda p: 1 - (1 - p) ** 2)([0.0, 4.0])  # the mean of the worse of two draws
    1.0
    """

    distortion: Callable[[th.Tensor], th.Tensor]

    def __post_init__(self) -> None:
        curve = self.distortion(th.linspace(0, 1, 1001, dtype=th.float64))
        if not (abs(curve[0]) < 1e-6 and abs(curve[-1] - 1) < 1e-6 and (curve.diff() > -ROUNDING).all()):
            raise ValueError("distortion must rise from g(0) = 0 to g(1) = 1")

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        # Clamped because the slope of a distortion such as √p is infinite at an end.
        below = weights.cumsum(0)[:-1].clamp(1e-300, 1 - 1e-16)
        return returns[-1] - returns.diff() @ self.distortion(below)


def _quantile(returns: th.Tensor, weights: th.Tensor, level: float) -> th.Tensor:
    return returns[min(int(th.searchsorted(weights.detach().cumsum(0), level)), len(returns) - 1)]


def _tail_sum(returns: th.Tensor, weights: th.Tensor, level: float) -> th.Tensor:
    """∫ quantile(p) dp from 0 to `level`."""
    # Where the tail ends between two returns either one gives the value, but only the upper leaves the tail a gradient.
    quantile = _quantile(returns, weights, level * (1 + ROUNDING))
    return level * quantile + weights @ (returns - quantile).clamp(max=0)
