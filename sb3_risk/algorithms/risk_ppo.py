"""RiskPPO: PPO on the influence function of any risk measure, under any limits."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_risk import defaults, optimizers
from sb3_risk.algorithms.episodic import EpisodicAlgorithm
from sb3_risk.limits import Limit
from sb3_risk.measures import Mean, RiskMeasure
from sb3_risk.rollouts.env_setup import AnyEnv
from sb3_risk_envs.checks import check_count, check_number

RECENT_EPISODES = 4096
RECENT_BATCHES = 7
CLOSING_SHARE = 0.1
LARGEST_LOG_RATIO = 20

PROPORTIONAL_GAIN = 15
INTEGRAL_GAIN = 80


class RiskPPO(EpisodicAlgorithm):
    """PPO (Schulman et al. 2017) on the game that pays u(R) at each episode's end, with u refitted to every batch.

    With limits, u is the influence of the Lagrangian risk − Σ multiplier·violation.

    :param risk: the objective; by default the mean
    :param limits: bounds that the returns must meet. `learn` warns of any that they do not.
    :param batch_size: steps per minibatch; by default a quarter of the batch, up to 4,096
    :param n_epochs: by default 2, or 4 where episodes are long and the env has no array dynamics
    """

    _closing_returns: list[np.ndarray]
    _closing_weights: list[th.Tensor]

    most_timesteps = 12_000_000

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule | None = None,
        *,
        risk: RiskMeasure | None = None,
        limits: Sequence[Limit] = (),
        batch_size: int | None = None,
        n_epochs: int | None = None,
        clip_range: float | Schedule | None = None,
        clip_range_vf: None = None,
        target_kl: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.risk = Mean() if risk is None else risk
        self.limits = limits
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.clip_range = clip_range
        self.clip_range_vf = clip_range_vf
        self.target_kl = target_kl
        self.recent_returns: list[float] = []
        self.limit_pressures: dict[str, float] = {}
        self.unmet_limits: list[str] = []
        super().__init__(policy, env, learning_rate, **kwargs)

    def _check_settings(self) -> None:
        if not isinstance(self.limits, list | tuple) or not all(isinstance(limit, Limit) for limit in self.limits):
            raise TypeError(f"limits must be a list of Limit, got {self.limits!r}")
        for name in ("n_epochs", "batch_size"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        for name in ("clip_range", "target_kl"):
            if (value := getattr(self, name)) is not None and not callable(value):
                check_number(name, value, above=0)
        if self.clip_range_vf is not None:
            raise ValueError("clip_range_vf is not supported: the critic predicts a standardised utility, not rewards")
        super()._check_settings()

    def _default_timesteps(self) -> int:
        # Settling on a bound takes more precision than settling on a peak, where the objective is flat.
        return super()._default_timesteps() * (2 if self.limits else 1)

    def _pace(self) -> defaults.Pace:
        return defaults.ppo_pace(self._vec_env, self._budget)

    def train(self) -> None:
        buffer = self.rollout_buffer
        size = self.batch_size or defaults.minibatch_size(self._vec_env, buffer.mean_length, buffer.pos, 4)
        n_epochs = self.n_epochs or defaults.n_epochs(self._vec_env, buffer.mean_length)
        minibatches = [steps for _ in range(n_epochs) for steps in buffer.minibatches(size, self.rng)]
        clip_range = FloatSchedule(self.clip_range or defaults.clip_range(buffer.twinned))(
            self._current_progress_remaining
        )
        target_kl = self.target_kl or defaults.target_kl(self.action_space)
        with self._update(self._utilities(), minibatches):
            for steps in minibatches:
                scores, advantages = self.actor.score(steps), buffer.advantages[steps]
                log_ratios = np.minimum(scores.log_probs - buffer.log_probs[steps], LARGEST_LOG_RATIO)
                if target_kl and steps is not minibatches[0] and _kl(log_ratios) > 1.5 * target_kl:
                    break
                ratios = np.exp(log_ratios)
                # Where the clip binds, the surrogate is flat. Elsewhere its gradient is ratio·advantage·∇log π.
                free = ((ratios - 1) * np.sign(advantages) < clip_range) & (log_ratios < LARGEST_LOG_RATIO)
                optimizers.zero_grad(self.policy.optimizer)
                self._add_gradient(scores, ratios * advantages * free, len(steps))
                self._step()
        self.logger.record("train/approx_kl", _kl(log_ratios))
        self.logger.record("train/clip_fraction", float(np.mean(np.abs(np.expm1(log_ratios)) > clip_range)))
        self.logger.record("train/entropy", float(scores.entropy.mean()))
        if self.limits and self.warmup_progress == 1 and self._run_progress > 1 - CLOSING_SHARE:
            self._close_in()

    def _close_in(self) -> None:
        """The policy swings about a limit that it meets on average, so a run ends on its average recent weights."""
        self._closing_returns.append(self.rollout_buffer.episode_returns)
        weights = [weight.data for name, weight in self.policy.named_parameters() if name != "log_std"]
        self._closing_weights = self._closing_weights or [weight.clone() for weight in weights]
        for average, weight in zip(self._closing_weights, weights, strict=True):
            average.lerp_(weight, 1 / len(self._closing_returns))
            if self.num_timesteps >= self._total_timesteps:
                weight.copy_(average)

    def _utilities(self) -> np.ndarray:
        """u for the batch. Recent returns help to place it: a small batch alone often holds no rare loss at all."""
        returns = self.rollout_buffer.episode_returns
        pool, batch = np.append(returns, self.recent_returns), slice(len(returns))
        self.recent_returns = pool[: min(RECENT_EPISODES, RECENT_BATCHES * len(returns))].tolist()
        utilities = self._blended(self._influence(self.risk, pool)[batch])
        if self.limits:
            size = self.averages.size("objective", utilities - utilities.mean())
            for index, limit in enumerate(self.limits):
                influence = self._influence(limit.measure, pool)
                self._check_utilities(influence)
                multiplier = self._multipliers[index] = size * self._adjust_pressure(limit, pool, influence)
                utilities = utilities + multiplier * limit.sign * influence[batch]
                self.logger.record(f"limits/{index}_value", limit.measure(returns))
                self.logger.record(f"limits/{index}_multiplier", multiplier)
        return utilities

    def _adjust_pressure(self, limit: Limit, returns: np.ndarray, influence: np.ndarray) -> float:
        """The limit's multiplier per unit of the objective's noise, by proportional-integral control.

        The violation is counted in units of one episode's noise, so that the gains suit rewards of any size.
        """
        noise = self.averages.size(str(limit), influence - influence.mean())
        error = float(np.clip(limit.violation(returns) / noise, -0.1, 0.1))
        pressure = self.limit_pressures.get(str(limit), 0.0)
        pressure += INTEGRAL_GAIN * min(self._batch_share, 0.02) * error * (1 + pressure)
        # The sweep breaks the limit on purpose, which must not wind the integral up.
        pressure = float(np.clip(pressure, 0, 3 if self._sweeps and self.warmup_progress < 1 else 1000))
        self.limit_pressures[str(limit)] = pressure
        return max(0.0, pressure + PROPORTIONAL_GAIN * error * (1 + pressure)) / noise

    def _score(self, returns: np.ndarray) -> float:
        violations = [limit.violation(returns) for limit in self.limits]
        return self.risk(returns) - float(np.dot(self._multipliers, violations))

    def _follow_sweep(self) -> bool:
        if went_back := super()._follow_sweep():
            self.recent_returns = []
        return went_back

    def _begin_run(self, budget: int) -> None:
        super()._begin_run(budget)
        self._multipliers = [0.0] * len(self.limits)
        self._closing_returns, self._closing_weights = [], []

    def _end_run(self) -> None:
        super()._end_run()
        returns = np.concatenate(self._closing_returns) if self._closing_returns else np.array(self.recent_returns)
        unmet = [limit for limit in self.limits if len(returns) and not limit.is_met(returns)]
        self.unmet_limits = [str(limit) for limit in unmet]
        for limit in unmet:
            warnings.warn(
                f"The limit {limit} was not met: over the last {len(returns):,} episodes it stood at "
                f"{limit.measure(returns):.4g}. It may be out of reach, or need a longer run.",
                stacklevel=3,
            )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_closing_returns", "_closing_weights"]


def _kl(log_ratios: np.ndarray) -> float:
    return float(np.mean(np.expm1(log_ratios) - log_ratios))
