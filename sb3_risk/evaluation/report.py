"""What a sample of returns says about risk, and how sure it is."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from sb3_risk.measures import CVaR, GiniDeviation, Mean, RiskMeasure, Std, VaR
from sb3_risk.measures.tail import TailMeasure
from sb3_risk_envs.checks import check_number

MIN_TAIL_EPISODES = 20


@dataclass(frozen=True, eq=False)
class RiskReport:
    """The result of `evaluate_risk`. Any sample of returns can also be wrapped in one.

    :param deterministic: whether the model took its likeliest actions; `None` for a plain function
    :param reward_moments: the mean and the variance of the per-step reward
    """

    returns: np.ndarray = field(repr=False)
    name: str = "policy"
    deterministic: bool | None = None
    lengths: np.ndarray | None = field(default=None, repr=False)
    reward_moments: tuple[float, float] | None = field(default=None, repr=False)
    gamma: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "returns", np.asarray(self.returns, np.float64))

    def score(self, measure: RiskMeasure) -> float:
        """The measure of these returns. Warns if too few of them lie in its tail."""
        if note := self.tail_note(measure):
            warnings.warn(note, stacklevel=2)
        return measure(self.returns)

    def tail_note(self, measure: RiskMeasure) -> str | None:
        n_episodes = len(self.returns)
        if not isinstance(measure, TailMeasure) or n_episodes * measure.alpha >= MIN_TAIL_EPISODES:
            return None
        return (
            f"Too few episodes for {measure}: {n_episodes * measure.alpha:.3g} of {n_episodes:,} lie in its tail. "
            f"Use at least {math.ceil(MIN_TAIL_EPISODES / measure.alpha):,}."
        )

    def interval(self, measure: RiskMeasure, confidence: float = 0.95) -> tuple[float, float]:
        """A confidence interval: from order statistics for VaR, else from the spread of the measure's influence."""
        from scipy import stats

        check_number("confidence", confidence, above=0, below=1)
        n_episodes = len(self.returns)
        if isinstance(measure, VaR):
            low, high = stats.binom.interval(confidence, n_episodes, measure.alpha)
            ordered = np.concatenate([[-np.inf], np.sort(self.returns), [np.inf]])
            return float(ordered[int(low)]), float(ordered[int(high) + 1])
        if n_episodes < max(2, measure.min_episodes):
            return -math.inf, math.inf
        # The influence of a tail measure is skewed, and Hall's (1992) transformation allows for that.
        influence, value = measure.influence(self.returns), measure(self.returns)
        spread = influence.std(ddof=1)
        skew = np.mean(((influence - influence.mean()) / spread) ** 3) if spread > 0 else 0.0
        scores = stats.t.ppf([(1 + confidence) / 2, (1 - confidence) / 2], n_episodes - 1) / math.sqrt(n_episodes)
        if abs(skew) > 1e-6:
            scores = 3 / skew * (np.cbrt(1 + skew * (scores - skew / (6 * n_episodes))) - 1)
        return float(value - spread * scores[0]), float(value - spread * scores[1])

    def to_frame(self, alpha: float = 0.05, confidence: float = 0.95) -> pd.DataFrame:
        """One row per statistic, with the columns value, low and high."""
        measures = {"mean": Mean(), "std": Std(), "gini": GiniDeviation(), "VaR": VaR(alpha), "CVaR": CVaR(alpha)}
        rows = {
            name: (measure(self.returns), *self.interval(measure, confidence)) for name, measure in measures.items()
        }
        # No sample can bound the worst case from below.
        rows["worst"] = (self.returns.min(), -math.inf, self.returns.min())
        if note := self.tail_note(CVaR(alpha)):
            warnings.warn(note, stacklevel=2)
        return pd.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high"])

    def summary(self, alpha: float = 0.05, confidence: float = 0.95) -> str:
        """`to_frame` as text, with how the episodes were played and any caveat."""
        with warnings.catch_warnings(action="ignore"):
            table = self.to_frame(alpha, confidence).to_string(float_format="{:.5g}".format)
        mode = {None: "", True: ", deterministic actions", False: ", sampled actions"}[self.deterministic]
        discount = "" if self.gamma == 1 else f", discounted by gamma={self.gamma:g}"
        lines = [
            f"{self.name}: {len(self.returns):,} episodes{mode}{discount}",
            table,
            f"VaR and CVaR are of the worst {100 * alpha:g}%. low and high: {100 * confidence:g}% confidence.",
            self.tail_note(CVaR(alpha)),
        ]
        return "\n".join(filter(None, lines))

    def plot(self, alpha: float = 0.05, ax: Any = None) -> Any:
        """The histogram of returns, with the worst fraction `alpha` marked. Returns the matplotlib axes."""
        return compare([self], alpha).plot(ax)


@dataclass(frozen=True)
class Comparison:
    """Several reports side by side."""

    reports: list[RiskReport]
    alpha: float

    def to_frame(self, intervals: bool = False) -> pd.DataFrame:
        """One row per report. With `intervals`, each statistic has the columns value, low and high."""
        frames = [report.to_frame(self.alpha) for report in self.reports]
        rows = [frame.stack() if intervals else frame["value"] for frame in frames]
        return pd.DataFrame(rows, index=[report.name for report in self.reports])

    def summary(self) -> str:
        table = self.to_frame().to_string(float_format="{:.5g}".format)
        return f"{table}\nVaR and CVaR are of the worst {100 * self.alpha:g}%."

    def plot(self, ax: Any = None) -> Any:
        """All the histograms on one set of axes, which is returned."""
        from sb3_risk.evaluation.plots import plot_returns

        return plot_returns([(report.name, report.returns) for report in self.reports], self.alpha, ax)


def compare(reports: Sequence[RiskReport] | Mapping[str, RiskReport], alpha: float = 0.05) -> Comparison:
    """Put reports in one table and one plot. A dict's keys replace their names."""
    if not reports:
        raise ValueError("compare needs at least one report")
    if isinstance(reports, Mapping):
        reports = [replace(report, name=name) for name, report in reports.items()]
    if len(discounts := {report.gamma for report in reports}) > 1:
        raise ValueError(f"These reports have different discounts, {sorted(discounts)}: pass evaluate_risk one gamma=")
    return Comparison(list(reports), alpha)
