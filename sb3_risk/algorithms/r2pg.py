"""R2PG: the mean-variance policy gradient with compositional SVRG. Equation numbers are those of Liu et al. (2018)."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy

from sb3_risk.algorithms.importance import effective_sample_share, trajectory_ratios
from sb3_risk.algorithms.risk_pg import RiskAverseAlgorithm
from sb3_risk.rollouts.env_setup import AnyEnv
from sb3_risk_envs.checks import check_choice, check_count, check_number


class R2PG(RiskAverseAlgorithm):
    """Maximises F(G(θ)), with F(y) = y₀ − λ(y₁ − y₀²) and G the batch's mean of G_j(θ) = w_j(θ)·[R_j, R_j²].

    w_j is episode j's likelihood ratio to the snapshot that played it. Each batch is one outer loop of Algorithm 2.

    :param n_inner_steps: K
    :param n_gradient_episodes: how many episodes j each inner gradient draws: 1 in the paper, by default batch / 2K
    :param n_moment_episodes: A, how many episodes each estimate of G draws; by default batch / 2K
    :param next_snapshot: "last" inner iterate, or a "random" one as in the paper
    :param min_sample_share: the inner loop ends when the effective sample size falls below this share
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        *,
        n_inner_steps: int = 3,
        n_gradient_episodes: int | None = None,
        n_moment_episodes: int | None = None,
        next_snapshot: str = "last",
        min_sample_share: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.n_inner_steps = n_inner_steps
        self.n_gradient_episodes = n_gradient_episodes
        self.n_moment_episodes = n_moment_episodes
        self.next_snapshot = next_snapshot
        self.min_sample_share = min_sample_share
        super().__init__(policy, env, **kwargs)

    def _check_settings(self) -> None:
        check_count("n_inner_steps", self.n_inner_steps)
        for name in ("n_gradient_episodes", "n_moment_episodes"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        check_choice("next_snapshot", self.next_snapshot, "last", "random")
        check_number("min_sample_share", self.min_sample_share, at_least=0, at_most=1)
        super()._check_settings()

    def train(self) -> None:
        returns, aversion = self.rollout_buffer.episode_returns, self.risk_aversion
        mean = returns.mean()  # G₀(θ̃), (3.12). F is linear in y₁, so no gradient needs G₁.
        utilities = self._centred(lambda r: (1 + 2 * aversion * mean) * r - aversion * r**2, mean)
        with self._update(self._blended(utilities)):
            full_gradient = self._gradient()  # (3.13)
            draws = [self._draw(self.n_gradient_episodes) for _ in range(self.n_inner_steps - 1)]
            corrections = [full_gradient - self._gradient(episodes) for episodes in draws]

            # At the snapshot the two sampled terms of (2.6) cancel.
            self._step_along(full_gradient)
            iterates, sample_share = [self._weights()], 1.0
            for episodes, correction in zip(draws, corrections, strict=True):
                gradient, sample_share = self._inner_gradient(episodes, self._draw(self.n_moment_episodes))
                if sample_share < self.min_sample_share:
                    break
                self._step_along(gradient + correction)  # (2.6)
                iterates.append(self._weights())
            if self.next_snapshot == "random":
                for parameter, value in zip(self._parameters, iterates[self.rng.integers(len(iterates))], strict=True):
                    parameter.data.copy_(value)
        self.logger.record("train/inner_steps", len(iterates))
        self.logger.record("train/effective_sample_share", sample_share)

    def _inner_gradient(self, episodes: np.ndarray, moment_episodes: np.ndarray) -> tuple[th.Tensor, float]:
        """The first term of (2.6), (∂G_j(θ))ᵀ∇F(Ĝ), and the effective sample share of the episodes behind it."""
        returns = self.rollout_buffer.episode_returns
        ratios = trajectory_ratios(self.actor, self.rollout_buffer, np.append(episodes, moment_episodes))
        gradient_ratios, moment_ratios = np.split(ratios, [len(episodes)])
        # Moving all returns by a constant moves no optimum, but (w − 1)·R is much less noisy about the mean.
        offsets = returns - returns.mean() if self.baseline else returns
        mean_change = np.mean((moment_ratios - 1) * offsets[moment_episodes])  # Ĝ₀ − G₀(θ̃), (2.5)
        utility_changes = 2 * self.risk_aversion * mean_change * offsets[episodes]
        return self._gradient(episodes, gradient_ratios, utility_changes), effective_sample_share(ratios)

    def _draw(self, size: int | None) -> np.ndarray:
        n_episodes = self.rollout_buffer.n_episodes
        return self.rng.integers(n_episodes, size=size or math.ceil(n_episodes / (2 * self.n_inner_steps)))

    @property
    def _parameters(self) -> list[th.Tensor]:
        """Those that have a gradient: the policy's own value network has none."""
        groups = self.policy.optimizer.param_groups
        return [parameter for group in groups for parameter in group["params"] if parameter.grad is not None]

    def _weights(self) -> list[th.Tensor]:
        return [parameter.detach().clone() for parameter in self._parameters]

    def _gradient(self, *args: np.ndarray) -> th.Tensor:
        self._backward(*args)
        return -th.cat([parameter.grad.flatten() for parameter in self._parameters])  # type: ignore[union-attr]

    def _step_along(self, gradient: th.Tensor) -> None:
        parameters = self._parameters
        for parameter, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = -part.view_as(parameter)
        self._step()
