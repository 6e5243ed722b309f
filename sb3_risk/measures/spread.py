"""The mean, measures of spread, and the objectives that trade one against the other."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch as th
from numpy.typing import ArrayLike

from sb3_risk.measures.base import RiskMeasure
from sb3_risk_envs.checks import check_number


def root(square: th.Tensor) -> th.Tensor:
    """√x, with gradient 0 and not ∞ at x = 0."""
    return square.sqrt() if square > 0 else square * 0


@dataclass(frozen=True)
class Mean(RiskMeasure):
    """E[R]."""

    min_episodes = 1

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        return weights @ returns


class Spread(RiskMeasure):
    higher_is_better = False


@dataclass(frozen=True)
class Variance(Spread):
    """E[(R − μ)²]."""

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        return weights @ (returns - weights @ returns) ** 2

    def influence(self, returns: ArrayLike, weights: ArrayLike | None = None) -> np.ndarray:
        """(R − μ′)², with μ′ the mean of the other episodes, which makes the gradient unbiased."""
        return super().influence(returns, weights) * _leave_one_out(returns) ** 2


@dataclass(frozen=True)
class GiniDeviation(Spread):
    """½E|R − R′| for independent R and R′, which is ∫F(1 − F). It is half of Gini's mean difference."""

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        below = weights.cumsum(0)[:-1]
        return returns.diff() @ (below * (weights.sum() - below))

    def influence(self, returns: ArrayLike, weights: ArrayLike | None = None) -> np.ndarray:
        """E′|R − R′| over the other episodes, which makes the gradient unbiased."""
        return super().influence(returns, weights) * _leave_one_out(returns)


@dataclass(frozen=True)
class Std(Spread):
    """√Var[R]."""

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        return root(Variance().evaluate(returns, weights))


@dataclass(frozen=True)
class Semideviation(Spread):
    """√E[(μ − R)₊²]: only returns below the mean count."""

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        return root(weights @ (weights @ returns - returns).relu() ** 2)


@dataclass(frozen=True)
class MeanSpread(RiskMeasure):
    """E[R] − λ·spread, where λ is `risk_aversion`."""

    spread: ClassVar[Spread]
    risk_aversion: float = 1.0

    def __post_init__(self) -> None:
        check_number("risk_aversion", self.risk_aversion, at_least=0)

    @property
    def min_episodes(self) -> int:
        return 2 if self.risk_aversion else 1

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        return weights @ returns - self.risk_aversion * self.spread.evaluate(returns, weights)

    def influence(self, returns: ArrayLike, weights: ArrayLike | None = None) -> np.ndarray:
        return np.asarray(returns, np.float64) - self.risk_aversion * self.spread.influence(returns, weights)


class MeanVariance(MeanSpread):
    """E[R] − λ·Var[R]. λ is in units of 1 / reward, so rescaling the rewards moves the optimum."""

    spread = Variance()


class MeanGini(MeanSpread):
    """E[R] − λ·½E|R − R′|. Coherent for λ ≤ 1; above that it is not monotone."""

    spread = GiniDeviation()


class MeanStd(MeanSpread):
    """E[R] − λ·std[R]."""

    spread = Std()


class MeanSemideviation(MeanSpread):
    """E[R] − λ·√E[(μ − R)₊²]. Coherent for λ ≤ 1."""

    spread = Semideviation()


@dataclass(frozen=True)
class Sharpe(RiskMeasure):
    """E[R] / std[R]. A certain return scores ±∞, or 0 if it is 0."""

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        mean, std = weights @ returns, Std().evaluate(returns, weights)
        if std > 0:
            return mean / std
        return std + (mean.detach().sign() * th.inf if mean else 0)


@dataclass(frozen=True)
class Entropic(RiskMeasure):
    """−ln E[exp(−λR)] / λ: the certainty equivalent of exponential utility."""

    risk_aversion: float = 1.0

    def __post_init__(self) -> None:
        check_number("risk_aversion", self.risk_aversion, at_least=0)

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        if self.risk_aversion == 0:
            return weights @ returns
        # Measured from the worst return, no exponent is positive. Small exponents need expm1 to keep their digits.
        worst = returns[weights > 0][0]
        exponents = (self.risk_aversion * (worst - returns)).clamp(max=0)
        log_mean = (weights @ exponents.expm1()).log1p() if exponents[-1] > -1 else (weights @ exponents.exp()).log()
        return worst - log_mean / self.risk_aversion


def _leave_one_out(returns: ArrayLike) -> float:
    """A distance to the other n − 1 episodes is n / (n − 1) times the distance to all n."""
    n_episodes = np.size(returns)
    return n_episodes / max(n_episodes - 1, 1)
