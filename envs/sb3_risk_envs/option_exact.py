"""Exact answers for AmericanOption-v0: the return distribution of any policy, and the optimum of each objective."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from sb3_risk_envs.checks import check_count, check_number
from sb3_risk_envs.option import AmericanOption

MAX_EXACT_HORIZON = 2_000

Utility = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ReturnDistribution:
    """Distinct returns in ascending order, and their probabilities."""

    returns: np.ndarray
    probabilities: np.ndarray

    def mean(self) -> float:
        return float(self.probabilities @ self.returns)

    def variance(self) -> float:
        return float(self.probabilities @ (self.returns - self.mean()) ** 2)

    def gini_deviation(self) -> float:
        return float(self.probabilities @ self.mean_distance(self.returns)) / 2

    def cvar(self, alpha: float) -> float:
        tail = np.diff(np.minimum(self.probabilities.cumsum(), alpha), prepend=0)
        return float(tail @ self.returns) / alpha

    def mean_distance(self, points: np.ndarray) -> np.ndarray:
        """E|x − R| for each x in `points`."""
        n_below = np.searchsorted(self.returns, points)
        mass = np.append(0, self.probabilities.cumsum())[n_below]
        moment = np.append(0, (self.probabilities * self.returns).cumsum())[n_below]
        return points * (2 * mass - 1) + self.mean() - 2 * moment


class ExactOption:
    """The option's lattice, solved by backward induction. Each `best_*` method returns the optimal value."""

    def __init__(self, option: AmericanOption) -> None:
        check_count("horizon", option.horizon, at_most=MAX_EXACT_HORIZON)
        self.option = option
        # Nodes are ordered by time, then by the number of rises.
        time, ups = np.tril_indices(option.horizon + 1)
        self._nodes = {"time": time, "ups": ups}
        self._layers = [slice(t * (t + 1) // 2, (t + 1) * (t + 2) // 2) for t in range(option.horizon + 1)]
        self._payoffs = option.payoff(self._nodes)
        self._returns, self._return_of_node = np.unique(self._payoffs, return_inverse=True)

    def distribution(self, exercise_probability: Callable[[np.ndarray], np.ndarray]) -> ReturnDistribution:
        """The returns of a policy, given as a function from a batch of observations to P(exercise)."""
        observations = self.option.observe(self._nodes)[: self._layers[-1].start]
        exercise = np.asarray(exercise_probability(observations), float)
        if exercise.shape != (len(observations),) or not ((exercise >= 0) & (exercise <= 1)).all():
            raise ValueError("exercise_probability must return one probability in [0, 1] per observation")
        return self._distribution(exercise)

    def best_mean(self) -> float:
        return self._best_response(lambda payoff: payoff).mean()

    def best_mean_variance(self, risk_aversion: float) -> float:
        """max over y of the risk-neutral problem with payoff R − λ(R − y)²."""
        check_number("risk_aversion", risk_aversion, at_least=0)

        def respond(centre: float) -> tuple[float, float]:
            found = self._best_response(lambda payoff: payoff - risk_aversion * (payoff - centre) ** 2)
            return found.mean(), found.mean() - risk_aversion * found.variance()

        # A policy's value in y is the parabola objective − λ(mean − y)². The upper envelope has finitely many
        # pieces, and a piece that lies between two known ones is the best response where those two cross.
        ends = respond(0.0), respond(self.best_mean())
        best, gaps = max(ends[0][1], ends[1][1]), [ends]
        while gaps and risk_aversion > 0:
            left, right = gaps.pop()
            width = right[0] - left[0]
            # Each end is optimal at some y, which caps the objective of every policy between them.
            if width <= 1e-9 * right[0] or max(left[1], right[1]) + risk_aversion * width**2 / 4 <= best:
                continue
            middle = respond((left[0] + right[0]) / 2 + (left[1] - right[1]) / (2 * risk_aversion * width))
            if left[0] < middle[0] < right[0]:
                best = max(best, middle[1])
                gaps += [(left, middle), (middle, right)]
        return best

    def best_cvar(self, alpha: float) -> float:
        """max over b of the risk-neutral problem with payoff b − (b − R)₊/α. The best b is one of the returns."""
        check_number("alpha", alpha, above=0, at_most=1)
        return max(self._best_capped_at(level).cvar(alpha) for level in self._returns)

    def best_mean_gini(self, risk_aversion: float, n_starts: int = 50) -> float:
        """A lower bound: the best fixed point of repeated linearisation, from policies that aim at many levels."""
        check_number("risk_aversion", risk_aversion, at_least=0)
        best = -np.inf
        for level in np.linspace(0, 3 * self.best_mean(), n_starts):
            current, value = ReturnDistribution(np.array([level]), np.ones(1)), -np.inf
            while True:
                utilities = self._returns - risk_aversion * current.mean_distance(self._returns)
                current = self._maximise(utilities)
                previous, value = value, current.mean() - risk_aversion * current.gini_deviation()
                if value <= previous:
                    break
                best = max(best, value)
        return float(best)

    def best_mean_with_cvar(self, alpha: float, at_least: float) -> float:
        """The best mean among policies, random ones included, whose CVaR(alpha) is `at_least`."""
        check_number("alpha", alpha, above=0, at_most=1)
        levels = self._returns[self._returns >= at_least]
        return self._best_mean_subject_to(
            (np.maximum(level - self._payoffs, 0), alpha * (level - at_least)) for level in levels
        )

    def best_mean_with_std(self, at_most: float, n_centres: int = 200) -> float:
        """The best mean among policies with std `at_most`: E(R − y)² ≤ at_most² for some y, taken from a grid."""
        check_number("at_most", at_most, at_least=0)
        centres = np.linspace(0, self.best_mean(), n_centres)
        return self._best_mean_subject_to(((self._payoffs - centre) ** 2, at_most**2) for centre in centres)

    def _best_capped_at(self, level: float) -> ReturnDistribution:
        return self._best_response(lambda payoff: np.minimum(payoff, level))

    def _best_response(self, utility: Utility) -> ReturnDistribution:
        return self._maximise(utility(self._returns))

    def _maximise(self, utility_of_return: np.ndarray) -> ReturnDistribution:
        utilities, p_up = utility_of_return[self._return_of_node], self.option.p_up
        exercise = np.zeros(self._layers[-1].start)
        values = utilities[self._layers[-1]]
        for layer in reversed(self._layers[:-1]):
            holding = p_up * values[1:] + (1 - p_up) * values[:-1]
            exercise[layer] = utilities[layer] >= holding
            values = np.maximum(utilities[layer], holding)
        return self._distribution(exercise)

    def _distribution(self, exercise: np.ndarray) -> ReturnDistribution:
        stops, alive = np.empty(len(self._payoffs)), np.ones(1)
        for layer in self._layers[:-1]:
            stops[layer] = alive * exercise[layer]
            alive = np.convolve(alive - stops[layer], [1 - self.option.p_up, self.option.p_up])
        stops[self._layers[-1]] = alive
        probabilities = np.bincount(self._return_of_node, stops)
        return ReturnDistribution(self._returns[probabilities > 0], probabilities[probabilities > 0])

    def _best_mean_subject_to(self, alternatives: Iterable[tuple[np.ndarray, float]]) -> float:
        """The best mean with E[cost] ≤ budget for any one (cost, budget). Each is a linear programme."""
        from scipy import optimize, sparse

        n_nodes, n_inner, p_up = len(self._payoffs), self._layers[-1].start, self.option.p_up
        inner = np.arange(n_inner)
        fall = inner + self._nodes["time"][:n_inner] + 1
        # The unknowns are the probability of stopping at each node, then of holding at each inner node.
        holding = sparse.coo_array(
            (np.repeat([1, p_up - 1, -p_up], n_inner), (np.concatenate([inner, fall, fall + 1]), np.tile(inner, 3)))
        )
        flow, source = sparse.hstack([sparse.eye_array(n_nodes), holding]), np.arange(n_nodes) == 0
        gains = np.pad(self._payoffs, (0, n_inner))
        solutions = [
            optimize.linprog(-gains, [np.pad(cost, (0, n_inner))], [budget], flow, source)
            for cost, budget in alternatives
        ]
        if not any(solution.success for solution in solutions):
            raise ValueError("No policy meets this limit")
        return max(-solution.fun for solution in solutions if solution.success)
