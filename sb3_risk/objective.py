"""From a measure and its limits to one utility per episode."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_risk.learning.settings import (
    INTEGRAL_GAIN,
    JUDGING_SHARE,
    LARGEST_ERROR,
    LIMIT_MARGIN,
    PROPORTIONAL_GAIN,
    RECENT_BATCHES,
    RECENT_EPISODES,
    TAIL_EPISODES,
)
from sb3_risk.learning.state import Averages, Stateful
from sb3_risk.learning.warm_up import WarmUp
from sb3_risk.limits import Limit
from sb3_risk.measures import RiskMeasure


class Objective(Stateful):
    """u is the influence of the Lagrangian risk − Σ multiplier·violation, eased in by the warm-up.

    A small batch often holds no rare loss at all, so u is fitted to recent returns as well: as many as a tail
    needs or, if it `pools_widely`, a few batches' worth. If it `centres`, u has a mean near 0 whatever the offset.
    """

    saved = ("recent_returns", "limit_pressures", "averages")

    def __init__(
        self,
        risk: RiskMeasure,
        limits: Sequence[Limit],
        warm_up: WarmUp,
        pools_widely: bool = False,
        centres: bool = True,
    ) -> None:
        self.warm_up, self.pools_widely, self.centres, self.averages = warm_up, pools_widely, centres, Averages()
        self.recent_returns: Any = []
        self.limit_pressures: dict[str, float] = {}
        self.aim(risk, limits)

    def aim(self, risk: RiskMeasure, limits: Sequence[Limit]) -> None:
        self.risk, self.limits, self.multipliers = risk, limits, [0.0] * len(limits)

    @property
    def measures(self) -> list[RiskMeasure]:
        return [self.risk, *(limit.measure for limit in self.limits)]

    @property
    def tail_episodes(self) -> int:
        """How many episodes it takes to show the deepest tail, or 0 if no measure has one."""
        return max((measure.min_episodes for measure in self.measures if measure.min_episodes > 2), default=0)

    def influence(self, returns: np.ndarray) -> np.ndarray:
        """The objective's own influence on a new batch, which joins the recent returns."""
        self._pool, n_episodes = np.append(returns, self.recent_returns), len(returns)
        wide = min(RECENT_EPISODES, RECENT_BATCHES * n_episodes) if self.pools_widely else 0
        self.recent_returns = self._pool[: max(wide, TAIL_EPISODES * self.tail_episodes - n_episodes)]
        return self._influence(self.risk, n_episodes)[:n_episodes]

    def utilities(self, returns: np.ndarray, share_of_run: float) -> np.ndarray:
        """u(R) for a new batch that took this share of the run. The multipliers move with it."""
        utilities, n_episodes = self.warm_up.blend(self.influence(returns), returns), len(returns)
        size = self.averages.size("objective", utilities - utilities.mean()) if self.limits else 0.0
        for index, limit in enumerate(self.limits):
            influence = self._influence(limit.measure, n_episodes)
            self.multipliers[index] = size * self._adjust_pressure(limit, influence, n_episodes, share_of_run)
            utilities = utilities + self.multipliers[index] * limit.sign * influence[:n_episodes]
        return utilities

    def eased(self, utilities: np.ndarray, returns: np.ndarray) -> np.ndarray:
        """The utilities of an algorithm's own rule, centred, and as the warm-up has them."""
        utilities = self._checked(utilities)
        if self.centres or self.warm_up.risk_share < 1:
            utilities = utilities - self.averages.mean("utility", utilities.mean())
        return self.warm_up.blend(utilities, returns)

    def _influence(self, measure: RiskMeasure, n_episodes: int) -> np.ndarray:
        influence = self._checked(self.warm_up.influence(measure, self._pool, n_episodes))
        return influence - influence.mean() if self.centres else influence

    def metrics(self, returns: np.ndarray) -> dict[str, float]:
        value, mean = self.risk(returns), float(returns.mean())
        metrics = {
            "risk/objective": value,
            "risk/mean": mean,
            "risk/std": float(returns.std()),
            "risk/risk": mean - value,
        }
        for index, (limit, multiplier) in enumerate(zip(self.limits, self.multipliers, strict=True)):
            metrics |= {f"limits/{index}_value": limit.measure(returns), f"limits/{index}_multiplier": multiplier}
        return metrics

    def _adjust_pressure(self, limit: Limit, influence: np.ndarray, n_episodes: int, share_of_run: float) -> float:
        """The limit's multiplier per unit of the objective's noise, by proportional-integral control.

        The violation is counted in units of one episode's noise, so that the gains suit rewards of any size.
        """
        noise = self.averages.size(str(limit), influence - influence.mean())
        margin = min(LARGEST_ERROR, LIMIT_MARGIN * math.sqrt(share_of_run / JUDGING_SHARE / n_episodes))
        error = float(np.clip(limit.violation(self._pool) / noise + margin, -LARGEST_ERROR, LARGEST_ERROR))
        pressure = self.limit_pressures.get(str(limit), 0.0)
        pressure += INTEGRAL_GAIN * min(share_of_run, 0.02) * error * (1 + pressure)
        # The search breaks the limit on purpose, which must not wind the integral up.
        pressure = float(np.clip(pressure, 0, 3 if self.warm_up.progress < 1 else 1000))
        self.limit_pressures[str(limit)] = pressure
        return max(0.0, pressure + PROPORTIONAL_GAIN * error * (1 + pressure)) / noise

    def _checked(self, utilities: np.ndarray) -> np.ndarray:
        if not np.isfinite(np.square(utilities).sum()):
            measures = " or ".join(map(str, self.measures))
            raise ValueError(f"The influence of {measures} on this batch is NaN or too large, so no step was taken")
        return utilities
