"""Which weights a run ends on. Each ending is shown every batch, just after the update that it led to."""

import copy
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_risk.learning.settings import CLOSING_SHARE
from sb3_risk.measures import RiskMeasure
from sb3_risk.measures.compound import objective_sign
from sb3_risk.measures.intervals import episodes_needed, plausible_extreme
from sb3_risk.measures.sample import Sample


class AverageWeights:
    """A policy swings about a limit that it meets on average, so such a run ends on its average closing weights."""

    def __init__(self, policy: nn.Module) -> None:
        # The action noise only narrows.
        self._weights = [weight.data for name, weight in policy.named_parameters() if name != "log_std"]
        self._averages: list[th.Tensor] = []
        self._count = 0

    def add(self, batch: Sample, progress: float) -> bool:
        """`progress` is that at the batch's end. Nothing is ever taken back, so this returns False."""
        if progress > 1 - CLOSING_SHARE:
            self._averages, self._count = self._averages or copy.deepcopy(self._weights), self._count + 1
            for average, weight in zip(self._averages, self._weights, strict=True):
                average.lerp_(weight, 1 / self._count)
                if progress >= 1:
                    weight.copy_(average)
        return False


class _Stretch(NamedTuple):
    """A stretch of the run, with the weights from its middle. A higher score is better."""

    score: float
    episodes: Sample
    weights: dict[str, Any]


class BestWeights:
    """A run that has become clearly worse than it once was goes back, and spends its closing stretch from there.

    Fresh episodes so have the last word: if the env has changed, as under a curriculum, it returns to where it was.
    """

    def __init__(self, policy: nn.Module, risk: RiskMeasure) -> None:
        self._policy, self._risk = policy, risk
        self._batches: list[Sample] = []
        self._midway: dict[str, Any] = {}
        self._best: _Stretch | None = None
        self._n_stretches = 0

    def forget(self) -> None:
        """The episodes so far are no guide to what is best from now on."""
        self._batches, self._midway, self._best = [], {}, None

    def add(self, batch: Sample, progress: float) -> bool:
        """`progress` is that at the batch's end. Returns whether the policy was put back."""
        self._batches.append(batch)
        if not self._midway and progress / CLOSING_SHARE >= self._n_stretches + 0.5:
            weights = self._policy.state_dict()
            self._midway = {name: copy.deepcopy(values) for name, values in weights.items() if name != "log_std"}
        if (n_stretches := int(progress / CLOSING_SHARE + 1e-9)) == self._n_stretches:
            return False
        self._n_stretches, best, latest = n_stretches, self._best, self._end_stretch()
        closing = n_stretches + 1 >= round(1 / CLOSING_SHARE)
        if latest and (closing or best is None or latest.score > best.score):
            self._best = latest
        if went_back := bool(closing and best and latest and self._clearly_beats(best, latest)):
            self._policy.load_state_dict(best.weights, strict=False)  # type: ignore[union-attr]
        return went_back

    def _end_stretch(self) -> _Stretch | None:
        """`None` if its episodes are too few to judge, in which case they count towards the next."""
        episodes = Sample.joined(self._batches)
        if episodes.n_episodes < episodes_needed(self._risk):
            return None
        weights, self._batches, self._midway = self._midway, [], {}
        return _Stretch(objective_sign(self._risk) * episodes.score(self._risk), episodes, weights)

    def _clearly_beats(self, first: _Stretch, second: _Stretch) -> bool:
        if first.score <= second.score:
            return False
        risk, sign = self._risk, objective_sign(self._risk)
        at_worst, at_best = (
            plausible_extreme(risk, first.episodes, -sign),
            plausible_extreme(risk, second.episodes, sign),
        )
        return sign * at_worst > sign * at_best
