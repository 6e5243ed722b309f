"""Limits on risk in the user's own units."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sb3_risk.measures import RiskMeasure
from sb3_risk_envs.checks import check_number

TOLERANCE = 0.02


@dataclass(frozen=True)
class Limit:
    """A bound on a measure of the return: `Limit(CVaR(0.25), at_least=0.25)` or `Limit(Std(), at_most=0.1)`."""

    measure: RiskMeasure
    at_least: float | None = None
    at_most: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.measure, RiskMeasure):
            raise TypeError(f"A limit needs a RiskMeasure instance, such as Std(), got {self.measure!r}")
        if (self.at_least is None) == (self.at_most is None):
            raise ValueError("A limit takes exactly one of at_least and at_most. For a range, give two limits.")
        if self.at_most is None:
            check_number("at_least", self.at_least)
        else:
            check_number("at_most", self.at_most, at_least=None if self.measure.higher_is_better else 0)

    @property
    def bound(self) -> float:
        return self.at_least if self.at_least is not None else self.at_most  # type: ignore[return-value]

    @property
    def sign(self) -> int:
        """+1 if the measure must be high enough, −1 if it must be low enough."""
        return 1 if self.at_most is None else -1

    def violation(self, returns: ArrayLike) -> float:
        """By how much these returns miss the limit, in the measure's units. It is ≤ 0 if they meet it."""
        return self.sign * (self.bound - self.measure(returns))

    def is_met(self, returns: ArrayLike) -> bool:
        """Whether these returns meet the limit to within 2% of the bound.

        That slack is kept between 1% and 10% of one episode's noise, for a bound near 0 or returns with a large offset.
        """
        noise = self.measure.influence(returns).std()
        return bool(self.violation(returns) <= np.clip(TOLERANCE * abs(self.bound), 0.01 * noise, 0.1 * noise))

    def __str__(self) -> str:
        return f"{self.measure} {'>=' if self.sign > 0 else '<='} {self.bound:g}"
