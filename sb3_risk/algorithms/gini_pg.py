"""GiniPG: the policy gradient of the mean less the Gini deviation (Luo et al. 2023)."""

from typing import Any

import numpy as np
from stable_baselines3.common.policies import BasePolicy

from sb3_risk.algorithms.policy_gradient import RiskAverseAlgorithm
from sb3_risk.measures import MeanGini, RiskMeasure
from sb3_risk.rollouts.env_setup import AnyEnv
from sb3_risk_envs.checks import check_count, check_number


class GiniPG(RiskAverseAlgorithm):
    """θ += η·mean[w·(R − λ·E′|R − R′|)·z], where E′ runs over the batch's other episodes.

    w is an episode's likelihood ratio to the policy that played it, which is 1 on a batch's first use.

    :param n_epochs: the most steps to take on one batch
    :param ratio_range: δ. Ratios are clipped to 1 ± δ.
    :param min_sample_share: reuse ends when a smaller share of the ratios than this lies within 1 ± δ
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        *,
        n_epochs: int = 2,
        ratio_range: float = 0.5,
        min_sample_share: float = 0.6,
        **kwargs: Any,
    ) -> None:
        self.n_epochs = n_epochs
        self.ratio_range = ratio_range
        self.min_sample_share = min_sample_share
        super().__init__(policy, env, **kwargs)

    def _check_settings(self) -> None:
        check_count("n_epochs", self.n_epochs)
        check_number("ratio_range", self.ratio_range, above=0, below=1)
        check_number("min_sample_share", self.min_sample_share, at_least=0, at_most=1)
        super()._check_settings()

    @property
    def risk(self) -> RiskMeasure:  # type: ignore[override]
        return MeanGini(self.risk_aversion)

    def train(self) -> None:
        returns, episodes = self.rollout_buffer.episode_returns, np.arange(self.rollout_buffer.n_episodes)
        utilities = self.risk.influence(returns)
        advantages = self._advantages(utilities)
        self._descend(self.loss(advantages))
        n_steps, share_in_range = 1, 1.0
        while n_steps < self.n_epochs:
            ratios = self.scorer.episode_ratios(episodes)
            bounded = ratios.clip(1 - self.ratio_range, 1 + self.ratio_range)
            share_in_range = float(np.mean(bounded == ratios))
            if share_in_range < self.min_sample_share:
                break
            # E′ too is now an average under the ratios, which moves each episode's utility.
            loss = self.loss(advantages, episodes, bounded, self.risk.influence(returns, bounded) - utilities)
            self._descend(loss)
            n_steps += 1
        self.logger.record("train/inner_steps", n_steps)
        self.logger.record("train/share_in_range", share_in_range)
