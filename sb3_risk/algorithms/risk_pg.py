"""The batch policy gradient of any measure, and its named special cases."""

from typing import Any

from stable_baselines3.common.policies import BasePolicy

from sb3_risk.algorithms.episodic import EpisodicAlgorithm
from sb3_risk.measures import Mean, MeanVariance, RiskMeasure
from sb3_risk.rollouts.env_setup import AnyEnv


class RiskPG(EpisodicAlgorithm):
    """θ += η·mean[u(R)·z], where u is the influence of `risk` and z = Σ∇log π over an episode."""

    def __init__(
        self, policy: str | type[BasePolicy], env: AnyEnv | None, *, risk: RiskMeasure | None = None, **kwargs: Any
    ) -> None:
        self.risk = Mean() if risk is None else risk
        super().__init__(policy, env, **kwargs)

    def train(self) -> None:
        self._reinforce(self._influence(self.risk, self.rollout_buffer.episode_returns))


class Reinforce(EpisodicAlgorithm):
    """θ += η·mean[R·z], which is risk-neutral (Williams 1992)."""

    risk = Mean()

    def train(self) -> None:
        self._reinforce(self.rollout_buffer.episode_returns)


class RiskAverseAlgorithm(EpisodicAlgorithm):
    """An algorithm whose objective is set by one number, `risk_aversion` (λ). By default it is E[R] − λ·Var[R]."""

    def __init__(
        self, policy: str | type[BasePolicy], env: AnyEnv | None, *, risk_aversion: float = 1.0, **kwargs: Any
    ) -> None:
        self.risk_aversion = risk_aversion
        super().__init__(policy, env, **kwargs)

    @property
    def risk(self) -> RiskMeasure:  # type: ignore[override]
        return MeanVariance(self.risk_aversion)


class MeanVarPG(RiskAverseAlgorithm):
    """θ += η·mean[(R − λ(R − μ′)²)·z]. μ′ is the mean of the batch's other episodes, which is double sampling."""

    def train(self) -> None:
        self._reinforce(self.risk.influence(self.rollout_buffer.episode_returns))
