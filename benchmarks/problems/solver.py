"""The exact solver of any `FiniteProblem`, by dynamic programming over (time, state, return so far).

    solver = Solver(problem)
    CVaR(0.1)(*solver.distribution(policy))  # policy: a batch of observations → action probabilities
    solver.best(CVaR(0.1)).value

Every method rests on one fact: backward induction maximises E[u(R)] for any utility u of the whole return.
"""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.problems.finite import END, FiniteProblem
from sb3_risk.measures import CVaR, Entropic, Mean, MeanCVaR, MeanVariance, RiskMeasure

# A target this near the best one costs mean-variance under 1e-9·λ·unit².
TARGETS_PER_UNIT = 2**14
N_TARGETS = 16
LARGEST_EXPONENT = 700


class Distribution(NamedTuple):
    returns: np.ndarray
    probabilities: np.ndarray


@dataclass(frozen=True)
class Solution:
    """:param plan: for each time, the action at each of the solver's nodes"""

    value: float
    distribution: Distribution
    plan: list[np.ndarray]


@dataclass(frozen=True)
class _Layer:
    """The nodes (state, return so far) that some policy reaches at one time.

    `moves` has a row per node and action. Its columns are the `endings`, which are totals, then the next nodes.
    """

    nodes: dict[str, np.ndarray]
    moves: sparse.csr_array
    endings: np.ndarray


class Solver:
    """It sees the true state. Where some is hidden, its optimum is an upper bound until `is_attainable` confirms it."""

    def __init__(self, problem: FiniteProblem):
        self.problem = problem
        self._layers = list(_unroll(problem))
        totals = np.unique(np.concatenate([layer.endings for layer in self._layers]))
        self._slots = [np.searchsorted(totals, layer.endings) for layer in self._layers]
        #: Every return that some policy can earn, in ascending order.
        self.returns = problem.unit * totals + problem.offset

    def distribution(self, policy) -> Distribution:
        """The returns of `policy`, a function from a batch of observations to action probabilities."""
        return self._play(lambda time, reached: policy(self._observations(time, reached)))

    def best(self, risk: RiskMeasure) -> Solution:
        """Exact for `Mean`, `CVaR`, `MeanCVaR`, `MeanVariance` and `Entropic`. For any other, the best found."""
        methods = {
            Mean: lambda risk: self._respond(risk, self.returns),
            Entropic: self._best_entropic,
            CVaR: self._best_tail,
            MeanCVaR: self._best_tail,
            MeanVariance: self._best_mean_variance,
        }
        return methods.get(type(risk), self._best_found)(risk)

    def policy(self, solution: Solution):
        """The solution as a function of observations alone. It takes the first action where the plan never goes."""
        table, choices = {}, np.eye(self.problem.n_actions)

        def record(time, reached):
            actions = solution.plan[time][reached]
            table.update(zip(map(bytes, self._observations(time, reached)), actions, strict=True))
            return choices[actions]

        self._play(record)
        return lambda observations: choices[[table.get(bytes(row), 0) for row in observations]]

    def is_attainable(self, solution: Solution) -> bool:
        """Whether the solution's returns can be earned without seeing any hidden state."""
        earned = self.distribution(self.policy(solution))
        return np.allclose(earned.probabilities, solution.distribution.probabilities, rtol=1e-9, atol=0)

    def _observations(self, time, reached):
        return self.problem.observe({name: values[reached] for name, values in self._layers[time].nodes.items()})

    def _play(self, choose) -> Distribution:
        """Push probability forward. `choose(time, node numbers)` gives those nodes' action probabilities."""
        mass, probabilities = np.ones(1), np.zeros(len(self.returns))
        for time, (layer, slots) in enumerate(zip(self._layers, self._slots, strict=True)):
            reached = np.flatnonzero(mass)
            if not reached.size:
                break
            choices, flow = np.asarray(choose(time, reached), float), np.zeros((len(mass), self.problem.n_actions))
            # A network's probabilities sum to 1 only in single precision.
            flow[reached] = choices * (mass[reached] / choices.sum(1))[:, None]
            ended, mass = np.split(flow.ravel() @ layer.moves, [len(slots)])
            probabilities[slots] += ended
        return Distribution(self.returns, probabilities)

    def _respond(self, risk, utility) -> Solution:
        """The plan that maximises the mean of `utility`, which holds a number for each of `returns`."""
        values, plan = np.zeros(0), []
        for layer, slots in zip(self._layers[::-1], self._slots[::-1], strict=True):
            by_action = (layer.moves @ np.append(utility[slots], values)).reshape(-1, self.problem.n_actions)
            plan.insert(0, by_action.argmax(1))
            values = by_action[np.arange(len(by_action)), plan[0]]
        choices = np.eye(self.problem.n_actions)
        distribution = self._play(lambda time, reached: choices[plan[time][reached]])
        return Solution(risk(*distribution), distribution, plan)

    def _best_entropic(self, risk):
        exponents = risk.risk_aversion * (self.returns[[0, -1]].mean() - self.returns)
        if exponents[0] > LARGEST_EXPONENT:
            raise OverflowError(f"The returns span too wide a range for {risk}")
        return self._respond(risk, -np.exp(exponents) if risk.risk_aversion else self.returns)

    def _best_tail(self, risk):
        """CVaR is the most of b − E[(b − R)₊] / α, and the best b is a return (Bäuerle and Ott 2011)."""
        weight = getattr(risk, "weight", 1.0)

        def utility(target):
            return (1 - weight) * self.returns + weight * (target - (target - self.returns).clip(0) / risk.alpha)

        # Raising b adds no more than weight·b.
        return self._best_target(risk, utility, self.problem.unit, lambda low, high, width: low + weight * width)

    def _best_mean_variance(self, risk):
        """The variance is the least of E[(R − b)²] (Li and Ng 2000)."""

        def utility(target):
            return self.returns - risk.risk_aversion * (self.returns - target) ** 2

        # With λb² added, the best mean utility is convex in b, so it lies under its chords.
        def ceiling(low, high, width):
            return max(low, high) + risk.risk_aversion * width**2 / 4

        return self._best_target(risk, utility, self.problem.unit / TARGETS_PER_UNIT, ceiling)

    def _best_target(self, risk, utility, spacing, ceiling):
        """Maximise E[utility(b)] over plans and over a grid of targets b, by branch and bound.

        `ceiling` bounds it between two targets, given its value at the lower and the higher, and their distance.
        """
        best, heights, intervals = None, {}, []

        def visit(index):
            nonlocal best
            utilities = utility(self.returns[0] + spacing * index)
            found = self._respond(risk, utilities)
            heights[index] = found.distribution.probabilities @ utilities
            best = found if best is None or found.value > best.value else best

        def queue(low, high):
            if high - low > 1:
                heapq.heappush(intervals, (-ceiling(heights[low], heights[high], spacing * (high - low)), low, high))

        last = round(np.ptp(self.returns) / spacing)
        visit(0)
        visit(last)
        queue(0, last)
        while intervals and -intervals[0][0] > best.value:
            _, low, high = heapq.heappop(intervals)
            visit(middle := (low + high) // 2)
            queue(low, middle)
            queue(middle, high)
        return best

    def _best_found(self, risk):
        """Climb by repeated linearisation: from the best plan for the mean, and from plans that aim at many targets."""
        neutral = self._respond(risk, self.returns)
        quantiles = np.searchsorted(neutral.distribution.probabilities.cumsum(), [0.001, 0.9])
        misses = self.returns - np.linspace(*self.returns[quantiles], N_TARGETS)[:, None]
        # Some fear only a shortfall, and let the mean decide once they are safe. Others fear a miss on either side.
        utilities = [*(misses.clip(max=0) + self.returns / 100), *-(misses[::2] ** 2)]
        best, visited = neutral, set()
        for solution in (neutral, *(self._respond(risk, utility) for utility in utilities)):
            while solution.value not in visited:
                visited.add(solution.value)
                best = max(best, solution, key=lambda found: found.value)
                # Subclasses correct their influence for a finite sample, and this distribution is exact.
                following = self._respond(risk, RiskMeasure.influence(risk, *solution.distribution))
                if following.value > solution.value:
                    solution = following
        return best


def _unroll(problem):
    states, totals = np.array([problem.first_state]), np.zeros(1, int)
    for time in range(problem.horizon):
        nodes = {"time": np.full(len(states), time), "state": states, "total": totals}
        probabilities = problem.probabilities[time, states]
        possible = probabilities > 0
        totals = (totals[:, None, None] + problem.rewards[time, states])[possible]
        states = problem.successors[time, states][possible] if time + 1 < problem.horizon else END
        # END is negative, so the endings sort first.
        lowest, span = totals.min(), np.ptp(totals) + 1
        keys, columns = np.unique(states * span + totals - lowest, return_inverse=True)
        moves = sparse.csr_array((probabilities[possible], columns, np.append(0, possible.sum(-1).cumsum())))
        states, totals = keys // span, keys % span + lowest
        live = states != END
        yield _Layer(nodes, moves, totals[~live])
        states, totals = states[live], totals[live]
        if not live.any():
            return
