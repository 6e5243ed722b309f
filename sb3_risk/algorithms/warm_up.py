"""Brings risk aversion in gradually, so that a policy finds what bold play pays before it learns to be careful."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from sb3_risk.algorithms.collecting import EpisodeCollector
from sb3_risk.learning.averages import Averages
from sb3_risk.learning.cvar_sweep import Candidates, needs_sweep, swept_influence
from sb3_risk.limits import Limit
from sb3_risk.measures import Mean, RiskMeasure

BLEND_SHARE = 0.3
SWEEP_SHARE = 0.7


class WarmingUp(EpisodeCollector):
    """`warmup_progress` runs from 0 to 1 within one call of `learn`, however short. Later calls go on from there."""

    risk: RiskMeasure
    limits: Sequence[Limit] = ()
    critic: nn.Module

    def __init__(self, *args: Any, risk_warmup: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.risk_warmup = risk_warmup
        self.warmup_progress = 0.0
        self.best_mean_return: float | None = None
        self.averages = Averages()

    def _setup_model(self) -> None:
        super()._setup_model()
        self.averages = Averages(self.averages)
        self._candidates = Candidates()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_candidates"]

    @property
    def _measures(self) -> list[RiskMeasure]:
        return [self.risk, *(limit.measure for limit in self.limits)]

    @property
    def _sweeps(self) -> bool:
        return any(map(needs_sweep, self._measures))

    @property
    def _warmup_share(self) -> float:
        if not self._sweeps and (self.risk == Mean() or getattr(self.risk, "risk_aversion", None) == 0):
            return 0
        default = SWEEP_SHARE if self._sweeps else BLEND_SHARE
        return default if self.risk_warmup is None else self.risk_warmup

    def _begin_run(self, budget: int) -> None:
        # After a trial run, a much longer one warms up afresh. The later calls of a loop do not.
        if budget > 2 * self.lifetime_timesteps:
            self.warmup_progress, self.best_mean_return, self._candidates = 0.0, None, Candidates()
        if self._warmup_share == 0:
            self.warmup_progress = 1.0

    def _end_run(self) -> None:
        if self.warmup_progress < 1 and self.lifetime_timesteps:
            warnings.warn(
                f"Training stopped {self.warmup_progress:.0%} of the way through the risk warm-up, so this policy may "
                "be bolder than you asked. Call learn() again, or set risk_warmup=0 for runs that stop early.",
                stacklevel=3,
            )

    def _note_batch(self) -> None:
        if self.warmup_progress < 1:
            self.warmup_progress = min(1.0, self.warmup_progress + self._batch_share / self._warmup_share + 1e-12)
            mean = self.averages.mean("return", self.rollout_buffer.episode_returns.mean(), rate=0.3)
            self.best_mean_return = mean if self.best_mean_return is None else max(mean, self.best_mean_return)
        self.logger.record("train/warmup", self.warmup_progress)

    def _influence(self, measure: Any, returns: np.ndarray) -> np.ndarray:
        """The measure's influence, or what stands in for it during CVaR's sweep."""
        if self.warmup_progress < 1 and needs_sweep(measure):
            return swept_influence(measure, returns, self.best_mean_return or 0.0, self.warmup_progress)
        return measure.influence(returns)

    def _blended(self, utilities: np.ndarray) -> np.ndarray:
        """During the warm-up, a mix of the utilities and the plain returns, brought to one scale."""
        self._check_utilities(utilities)
        if self.warmup_progress == 1 or needs_sweep(self.risk):
            return utilities
        surprises = self.rollout_buffer.episode_returns - self.averages["return"][0]
        variances = [
            self.averages.mean(name, part.var(), 0.1)
            for name, part in [("unblended", utilities), ("surprise", surprises)]
        ]
        gain = math.sqrt(variances[0] / variances[1]) if all(variances) else 1.0
        return self.warmup_progress * utilities + (1 - self.warmup_progress) * gain * surprises

    def _check_utilities(self, utilities: np.ndarray) -> None:
        if not np.isfinite(np.square(utilities).sum()):
            measures = " or ".join(map(str, self._measures))
            raise ValueError(f"The influence of {measures} on this batch is NaN or too large, so no step was taken")

    def _follow_sweep(self) -> bool:
        """Note the networks after an update. At the sweep's end, go back to the best of them and return True."""
        if not self._sweeps or (self.warmup_progress == 1 and not self._candidates):
            return False
        networks = [self.policy, self.critic]
        self._candidates.record(self.warmup_progress, self.rollout_buffer.episode_returns, networks)
        if self.warmup_progress == 1:
            self._candidates.restore_best(self._score, networks)
        return self.warmup_progress == 1

    def _score(self, returns: np.ndarray) -> float:
        """What ranks the sweep's candidates."""
        return self.risk(returns)
