"""Fits the critic to replayed steps, and says what its forecasts are worth to each member."""

from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_risk.replay.family import CENTRE, N_MEMBERS, NEUTRAL, Family, sliced
from sb3_risk.replay.forecast import Forecast, Target
from sb3_risk.replay.frame import Frame
from sb3_risk.replay.ledger import Ledger, Moments
from sb3_risk.replay.networks import FamilyPolicy, mean_over
from sb3_risk.replay.utilities import Utilities
from sb3_risk.rollouts.rows import Rows, as_tensors, distinct, rows_at_once, select

NEAR = 3
#: The actor takes a smaller γᵗ for this. Beside the return so far, a fainter step would be lost to rounding.
FAINTEST = 0.01


class Situations(NamedTuple):
    """Where the actor is to be improved. An episode's totals would be `bases` + `units`·z from the family's anchor."""

    observations: Rows
    members: th.Tensor
    context: th.Tensor
    masks: th.Tensor | None
    bases: th.Tensor
    units: th.Tensor
    weights: th.Tensor


class Learner:
    """The env knows nothing of members, so any stored step is valid for any of them (Pires et al. 2025).

    :param single: whether the members are all alike, so that the centre stands for them
    :param judges: the critics that say what actions and members are worth
    """

    utilities: Utilities

    def __init__(
        self,
        policy: FamilyPolicy,
        frame: Frame,
        family: Family,
        ledger: Ledger,
        normalizer: Any,
        rng: np.random.Generator,
        single: bool,
        judges: Any,
    ) -> None:
        self.policy, self.frame, self.family, self.ledger, self.judges = policy, frame, family, ledger, judges
        self._normalizer, self._rng, self._single, self._device = normalizer, rng, single, policy.device

    def draw_members(self, count: int) -> np.ndarray:
        """The last one has no neighbours to learn from, so it gets three turns."""
        if self._single:
            return np.full(count, CENTRE)
        return np.minimum(self._rng.integers(N_MEMBERS + 2, size=count), NEUTRAL)

    def targets(self, count: int, n_steps: int) -> tuple[Any, ...]:
        """The critic's inputs for replayed steps, each with a member, and then the fields of their `Target`."""
        replayed = self.ledger.replay(self.ledger.at_ages(self._rng.random(count)), n_steps, self._normalizer)
        start, members = replayed.start, self.draw_members(count)
        inputs = start.observations, members, self.frame.context(start), replayed.actions
        steps = self._floats(self.frame.shifts(replayed)[..., None]), self._floats(replayed.carry[..., None])
        later = self._forecast(self.policy.critic_target, replayed.end, members)
        return as_tensors(inputs, self._device), *later.backed_up(*steps)

    def critic_loss(self, inputs: tuple[Any, ...], *target: th.Tensor) -> Any:
        forecasts = [Forecast.of(self.policy.forecast(critic, *inputs)) for critic in self.policy.critic]
        return sum(forecast.loss(Target(*target)) for forecast in forecasts)

    def situations(self, count: int) -> Situations:
        """Mostly recent ones, each for a member near the one that played it.

        What the observation hides of the time and the return so far must be as that member meets it.
        A step moves a discounted return by only γᵗ. It is weighted by 1 / γᵗ, so that late steps are learned as in SAC.
        """
        steps = self.ledger.at_ages(self._rng.random(count) ** 2)
        members = (self.ledger.members[steps] + self._rng.integers(-NEAR, NEAR + 1, count)).clip(0, NEUTRAL)
        members = self.draw_members(count) if self._single else members
        moments = self.ledger.moments(steps, self._normalizer)
        bases, reach = self.frame.totals(moments, self.ledger)[0], self.ledger.reach(moments.elapsed)
        reach[reach.max(1) < FAINTEST] = FAINTEST
        units, weights = reach * self.frame.unit, 1 / reach.max(1, keepdims=True)
        inputs = moments.observations, members, self.frame.context(moments), moments.masks
        scaled = (np.stack([bases - self.family.anchor, units]) / self.family.spread)[:, :, None, :, None]
        return Situations._make([*as_tensors(inputs, self._device), *self._floats(scaled), self._floats(weights)])

    def worth(self, outputs: th.Tensor, where: Situations) -> th.Tensor:
        """The weighted E[u(total)] for each step and action, from the critic's outputs for them."""
        values, probabilities = Forecast.of(outputs).atoms()
        totals = th.addcmul(where.bases, where.units, values)
        return where.weights * self.utilities(where.members, totals, probabilities)

    def rescale(self) -> None:
        """Fit the scaling of observations, and the critic's units."""
        count = min(1024, rows_at_once(self.policy.observation_space))
        moments = self.ledger.moments(self.ledger.at_ages(self._rng.random(count)), self._normalizer)
        self.policy.rescale(as_tensors(moments.observations, self._device))
        earlier, was_measured = self.frame.unit, self.frame.measured
        self.frame.fit(self.ledger)
        # What was forecast before a column had a unit is noise, which must not be magnified.
        self.policy.convert(self._floats(np.where(was_measured, earlier / self.frame.unit, 1)))
        if np.any(self.frame.measured != was_measured):
            self.family.reference = []

    def outlooks(self, most_starts: int) -> np.ndarray:
        """What the critic expects of each member from the stored starts. Axes: member, outcome, slice."""
        steps = self.ledger.starts()
        steps = steps[np.linspace(0, len(steps) - 1, min(most_starts, len(steps))).astype(int)]
        starts = self.ledger.moments(steps, self._normalizer)
        counts: np.ndarray = np.ones(len(steps))
        if found := distinct(tuple(starts)):
            starts, counts = Moments(*select(starts, found[0])), np.bincount(found[1])
        bases, units = (each.T[..., None] for each in self.frame.totals(starts, self.ledger))
        outlooks = []
        for member in [CENTRE] if self._single else range(N_MEMBERS):
            atoms = self._forecast(self.judges, starts, np.full(len(counts), member)).atoms()
            values, chances = (each.transpose(0, 1).cpu().numpy() for each in atoms)
            pairs = zip(bases + units * values, chances * counts[:, None], strict=True)
            outlooks.append([sliced(totals.ravel(), weights.ravel()) for totals, weights in pairs])
        return np.repeat(outlooks, N_MEMBERS // len(outlooks), axis=0)

    def surprises(self, steps: np.ndarray) -> np.ndarray:
        """How far each step moved the forecast of a utility that minds both the mean and the spread of every total."""
        size = rows_at_once(self.policy.observation_space)
        return np.concatenate([self._surprises(steps[at : at + size]) for at in range(0, len(steps), size)])

    def _surprises(self, steps: np.ndarray) -> np.ndarray:
        replayed = self.ledger.replay(steps, 1, self._normalizer)
        members = np.full(len(steps), CENTRE) if self._single else self.ledger.members[steps].astype(int)

        def utility(totals: np.ndarray) -> np.ndarray:
            gaps = (totals - self.family.anchor[:, None]) / self.family.spread[:, None]
            return gaps - np.abs(gaps) / 2

        def expected(moments: Moments, actions: np.ndarray | None = None) -> np.ndarray:
            atoms = self._forecast(self.policy.critic_target, moments, members, actions).atoms()
            values, chances = (each.cpu().numpy() for each in atoms)
            bases, units = (each[..., None] for each in self.frame.totals(moments, self.ledger))
            return (chances * utility(bases + units * values)).sum((1, 2))

        realized = utility(replayed.end.so_far[..., None]).sum((1, 2))
        after = np.where(self.ledger.dones[steps], realized, expected(replayed.end))
        return after - expected(replayed.start, replayed.actions)

    @th.no_grad()
    def _forecast(self, critics: Any, moments: Moments, members: np.ndarray, actions: Any = None) -> Forecast:
        """If each member plays on from its moment with no exploration, after any given `actions`."""
        columns = moments.observations, members, self.frame.context(moments), moments.masks, actions
        observations, players, context, masks, actions = as_tensors(columns, self._device)
        actions = self.policy.act(observations, players, masks) if actions is None else actions
        return Forecast.of(mean_over(critics, self.policy.forecast, observations, players, context, actions))

    def _floats(self, values: np.ndarray) -> th.Tensor:
        return th.as_tensor(values, dtype=th.float32, device=self._device)
