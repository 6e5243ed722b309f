"""From a measure and its limits to one utility per episode."""

import math
import re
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
from sb3_risk.measures import Mean, Probability, RiskMeasure
from sb3_risk.measures.compound import Compound, Term, objective_sign, terms_of
from sb3_risk.measures.sample import Sample
from sb3_risk.outcomes import Outcome


def outcomes_in(*things: object) -> list[Outcome]:
    """The outcomes named by these measures, limits and outcomes, or lists of them, each once and in order."""
    found: list[Outcome] = []
    for thing in things:
        if isinstance(thing, list | tuple):
            found += outcomes_in(*thing)
        elif isinstance(thing, Limit):
            found += outcomes_in(thing.measure)
        elif isinstance(thing, Compound):
            found += [term.outcome for term in thing.terms() if term.outcome is not None]
        elif isinstance(thing, Outcome):
            found.append(thing)
    return list(dict.fromkeys(found))


def outcome_metrics(sample: Sample) -> dict[str, float]:
    """Each outcome's mean, by a name such as 0_cost_wear. The number keeps names apart when SB3's logger cuts them."""
    metrics = {}
    for index, outcome in enumerate(outcomes_in(*sample)):
        words = re.findall(r"\w+", f"{index} {type(outcome).__name__} {getattr(outcome, 'key', '')}".lower())
        metrics["_".join(dict.fromkeys(words))] = float(sample[outcome].mean())
    return metrics


class Objective(Stateful):
    """u is the influence of the Lagrangian risk − Σ multiplier·violation, eased in by the warm-up.

    A small batch often holds no rare loss at all, so u is fitted to recent returns as well: as many as a tail
    needs or, if it `pools_widely`, a few batches' worth. If it `centres`, u has a mean near 0 whatever the offset.
    Each term of a measure is fitted, blurred and blended in the units of its own outcome.

    A batch is a `Sample`, or an array of returns.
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
        #: By each outcome's repr, for the same episodes as `recent_returns`.
        self.recent_outcomes: dict[str, Any] = {}
        self.limit_pressures: dict[str, float] = {}
        #: Whether the policy is still kept random. That can outlast the warm-up.
        self.exploring = False
        self.aim(risk, limits)

    def aim(self, risk: RiskMeasure, limits: Sequence[Limit]) -> None:
        self.risk, self.limits, self.multipliers = risk, limits, [0.0] * len(limits)

    def state_dict(self) -> dict[str, Any]:
        recent = {name: np.asarray(values).tolist() for name, values in self.recent_outcomes.items()}
        return super().state_dict() | {"recent_outcomes": recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.recent_outcomes = dict(state.get("recent_outcomes", {}))

    @property
    def measures(self) -> list[RiskMeasure]:
        """The plain measures of which the objective and the limits are made."""
        wholes = [self.risk, *(limit.measure for limit in self.limits)]
        return [term.measure for whole in wholes for term in terms_of(whole)]

    @property
    def tail_episodes(self) -> int:
        """How many episodes it takes to show the deepest tail, or 0 if no measure has one."""
        deepest = max([self.risk.min_episodes, *(limit.min_episodes for limit in self.limits)])
        return deepest if deepest > 2 else 0

    def utilities(self, batch: Any, share_of_run: float, drifts: bool = False) -> np.ndarray:
        """u for a new batch that took this share of the run. The multipliers move with it.

        :param drifts: whether the pool may be too small to centre u, which then also loses its running mean
        """
        batch, sign, terms = Sample.of(batch), objective_sign(self.risk), terms_of(self.risk)
        self._join_pool(batch)
        utilities = np.zeros(n_episodes := batch.n_episodes)
        for outcome in dict.fromkeys(term.outcome for term in terms):
            own = [term for term in terms if term.outcome == outcome]
            # The search starts at a threshold that half of the episodes pass, and ends at the real one.
            part = sign * self._influence(own, sign, n_episodes, (1 - self.warm_up.progress) / 2)[:n_episodes]
            if outcome is None or any(term.measure != Mean() for term in own):
                blend = self.eased if drifts else self.warm_up.blend
                part = blend(part, batch.gains(outcome), "" if outcome is None else f" of {outcome}")
            utilities = utilities + part
        size = self.averages.size("objective", utilities - utilities.mean()) if self.limits else 0.0
        for index, limit in enumerate(self.limits):
            must_pass = (limit.bound if limit.sign > 0 else 1 - limit.bound) if limit.is_on_probability else 0
            influence = self._influence(terms_of(limit.measure), limit.sign, n_episodes, must_pass / 2)
            self.multipliers[index] = size * self._adjust_pressure(limit, influence, n_episodes, share_of_run)
            utilities = utilities + self.multipliers[index] * limit.sign * influence[:n_episodes]
        return utilities

    def eased(self, utilities: np.ndarray, gains: np.ndarray, label: str = "") -> np.ndarray:
        """The utilities of an algorithm's own rule, centred, and as the warm-up has them."""
        utilities = self._checked(utilities)
        if self.centres or self.warm_up.risk_share < 1:
            utilities = utilities - self.averages.mean(f"utility{label}", utilities.mean())
        return self.warm_up.blend(utilities, gains, label)

    def _join_pool(self, batch: Sample) -> None:
        """The pool is the batch, and then as many recent episodes as have all its outcomes."""
        recent = Sample({key: self.recent_outcomes.get(str(key), []) for key in batch} | {None: self.recent_returns})
        n_recent, n_episodes = min(map(len, recent.values())), batch.n_episodes
        self._pool = Sample.joined([batch, recent.take(slice(n_recent))])
        wide = min(RECENT_EPISODES, RECENT_BATCHES * n_episodes) if self.pools_widely else 0
        kept = self._pool.take(slice(max(wide, TAIL_EPISODES * self.tail_episodes - n_episodes)))
        self.recent_returns = kept.pop(None)
        self.recent_outcomes = {str(outcome): values for outcome, values in kept.items()}

    def _influence(self, terms: list[Term], sign: int, n_episodes: int, passing: float) -> np.ndarray:
        """That of their sum, on the pool.

        :param sign: +1 if the sum is to rise, or −1
        :param passing: a probability's threshold is moved to where this share of the pool is on its better side
        """
        influence = np.zeros(self._pool.n_episodes)
        for weight, measure, outcome in terms:
            gains = self._pool.gains(outcome)
            if isinstance(measure, Probability):
                measure = measure.within_reach(gains, sign * weight > 0, passing)
            influence = influence + weight * self._checked(self.warm_up.influence(measure, gains, n_episodes))
        return influence - influence.mean() if self.centres else influence

    def metrics(self, batch: Any) -> dict[str, float]:
        batch = Sample.of(batch)
        value, mean = batch.score(self.risk), float(batch[None].mean())
        metrics = {"risk/objective": value, "risk/mean": mean, "risk/std": float(batch[None].std())}
        if not isinstance(self.risk, Compound | Probability):
            metrics["risk/risk"] = mean - value
        for index, (limit, multiplier) in enumerate(zip(self.limits, self.multipliers, strict=True)):
            metrics |= {f"limits/{index}_value": batch.score(limit.measure), f"limits/{index}_multiplier": multiplier}
        return metrics | {f"outcomes/{name}": mean for name, mean in outcome_metrics(batch).items()}

    def _adjust_pressure(self, limit: Limit, influence: np.ndarray, n_episodes: int, share_of_run: float) -> float:
        """The limit's multiplier per unit of the objective's noise, by proportional-integral control.

        The violation is counted in units of one episode's noise, so that the gains suit rewards of any size.
        """
        noise = self.averages.size(str(limit), influence - influence.mean())
        margin = min(LARGEST_ERROR, LIMIT_MARGIN * math.sqrt(share_of_run / JUDGING_SHARE / n_episodes))
        error = float(np.clip(limit.violation(self._pool) / noise + margin, -LARGEST_ERROR, LARGEST_ERROR))
        pressure = self.limit_pressures.get(str(limit), 0.0)
        pressure += INTEGRAL_GAIN * min(share_of_run, 0.02) * error * (1 + pressure)
        # The search and its noise break the limit on purpose, which must not wind the integral up.
        pressure = float(np.clip(pressure, 0, 3 if self.exploring or self.warm_up.progress < 1 else 1000))
        self.limit_pressures[str(limit)] = pressure
        return max(0.0, pressure + PROPORTIONAL_GAIN * error * (1 + pressure)) / noise

    def _checked(self, utilities: np.ndarray) -> np.ndarray:
        if not np.isfinite(np.square(utilities).sum()):
            measures = " or ".join(map(str, self.measures))
            raise ValueError(f"The influence of {measures} on this batch is NaN or too large, so no step was taken")
        return utilities
