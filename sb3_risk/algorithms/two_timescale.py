"""Three ways to avoid double sampling by tracking the return's moments on a faster timescale than the policy.

Each rule is written for one episode. On a batch, R and R² stand for their means and the policy steps are averaged.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_risk.algorithms.policy_gradient import RiskAverseAlgorithm
from sb3_risk.learning.settings import default_estimate_rate
from sb3_risk.measures import RiskMeasure, Sharpe, Variance
from sb3_risk.rollouts.env_setup import AnyEnv
from sb3_risk_envs.checks import check_number


class TwoTimescaleAlgorithm(RiskAverseAlgorithm):
    """`estimates` holds the running values by their names in the paper. They start from the first batch.

    :param estimate_rate: the fast step size, which no schedule touches. By default 0.5, or less on a tiny batch.
    """

    def __init__(
        self, policy: str | type[BasePolicy], env: AnyEnv | None, *, estimate_rate: float | None = None, **kwargs: Any
    ) -> None:
        self.estimate_rate = estimate_rate
        self.estimates: dict[str, float] = {}
        super().__init__(policy, env, **kwargs)

    def _check_settings(self) -> None:
        if self.estimate_rate is not None:
            check_number("estimate_rate", self.estimate_rate, above=0, at_most=1)
        super()._check_settings()

    @property
    def _compares_episodes(self) -> bool:
        return False

    def _track(self, name: str, samples: np.ndarray) -> np.ndarray:
        """Move an estimate towards the mean of `samples`. Returns, for each episode, where the others alone move it.

        An estimate that held the very episode that it weighs would bias the step, and can cancel the risk aversion.
        """
        rate, mean = self.estimate_rate or default_estimate_rate(len(samples)), samples.mean()
        old = self.estimates.get(name, mean)
        self.estimates[name] = float(old + rate * (mean - old))
        self.logger.record(f"train/{name}", self.estimates[name])
        others = mean + (mean - samples) / (len(samples) - 1) if len(samples) > 1 else np.array([old])
        return old + rate * (others - old)


@dataclass(frozen=True)
class BoundedVariance(RiskMeasure):
    """E[R] − λ·max(0, Var[R] − bound)²."""

    risk_aversion: float
    bound: float

    def evaluate(self, returns: th.Tensor, weights: th.Tensor) -> th.Tensor:
        excess = Variance().evaluate(returns, weights) - self.bound
        return weights @ returns - self.risk_aversion * excess.relu() ** 2


class TamarPG(TwoTimescaleAlgorithm):
    """Tamar et al. (2012). The right-hand sides all use J and V from before the update.

        J += a·(R − J)    V += a·(R² − J² − V)    θ += η·[R − λ·g′(V − b)·(R² − 2JR)]·z

    :param variance_bound: b, with g(x) = max(0, x)². Without it g′ = 1, and the objective is E[R] − λ·Var[R].
    :param sharpe: maximise E[R] / std[R] in place of those: θ += (η/√V)·[R − (J·R² − 2R·J²) / 2V]·z
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        *,
        variance_bound: float | None = None,
        sharpe: bool = False,
        **kwargs: Any,
    ) -> None:
        self.variance_bound = variance_bound
        self.sharpe = sharpe
        super().__init__(policy, env, **kwargs)

    def _check_settings(self) -> None:
        check_number("risk_aversion", self.risk_aversion, at_least=0)
        if self.variance_bound is not None:
            check_number("variance_bound", self.variance_bound, at_least=0)
            if self.sharpe:
                raise ValueError("variance_bound and sharpe=True are two different objectives: choose one")
        super()._check_settings()

    @property
    def risk(self) -> RiskMeasure:  # type: ignore[override]
        if self.sharpe:
            return Sharpe()
        return super().risk if self.variance_bound is None else BoundedVariance(self.risk_aversion, self.variance_bound)

    def train(self) -> None:
        returns = self.rollout_buffer.episode_returns
        mean, variance = self.estimates.get("J", returns.mean()), self.estimates.get("V", returns.var())

        def utility(r: Any) -> Any:
            by_variance = r**2 - 2 * mean * r
            if not self.sharpe:
                slope = 1 if self.variance_bound is None else 2 * max(0, variance - self.variance_bound)
                return r - self.risk_aversion * slope * by_variance
            # Until some variance has been seen the ratio has no gradient.
            return (r - mean * by_variance / (2 * variance)) / math.sqrt(variance) if variance > 0 else 0 * r

        loss = self.loss(self._advantages(self._centred(utility, mean)))
        self._descend(loss)
        # (R − J)² has the same mean as R² − J² once J is right, with far less noise, and is never negative.
        self._track("V", (returns - mean) ** 2 if self.baseline else returns**2 - mean**2)
        self._track("J", returns)


class SCPG(TwoTimescaleAlgorithm):
    """Stochastic composite policy gradient: Algorithm 1 of Liu et al. (2018).

    y += β·([R, R²] − y)    and then    θ += η·[(1 + 2λy₀)·R − λR²]·z
    """

    def train(self) -> None:
        returns, aversion = self.rollout_buffer.episode_returns, self.risk_aversion
        y0 = self._track("y0", returns)
        self._track("y1", returns**2)
        utilities = self._centred(lambda r: (1 + 2 * aversion * y0) * r - aversion * r**2, y0)
        loss = self.loss(self._advantages(utilities))
        self._descend(loss)


class MVP(TwoTimescaleAlgorithm):
    """Mean-variance policy gradient by block coordinate ascent (Xie et al. 2018). `estimate_rate` is 2β.

    y += β·(2R + 1/λ − 2y)    and then    θ += η·(2yR − R²)·z
    """

    def _check_settings(self) -> None:
        check_number("risk_aversion", self.risk_aversion, above=0)
        super()._check_settings()

    def train(self) -> None:
        lead = 1 / (2 * self.risk_aversion)
        y = self._track("y", self.rollout_buffer.episode_returns + lead)
        utilities = self._centred(lambda r: 2 * y * r - r**2, y - lead)
        loss = self.loss(self._advantages(utilities))
        self._descend(loss)
