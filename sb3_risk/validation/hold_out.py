"""Where episodes are drawn from recorded data, `learn` holds some back, and keeps only what works there too.

A `Dynamics` asks for this with `held_out_episodes` and `draw_from`, as `Allocation` does. Its observation space's
`signals` are the inputs by which a policy could tell one place in the data from another.
"""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import VecEnv

from sb3_risk.algorithms.episodic import EpisodicAlgorithm
from sb3_risk.evaluation.evaluate import evaluate_risk
from sb3_risk.learning.endings import BestWeights
from sb3_risk.measures.compound import objective_sign
from sb3_risk.measures.sample import Sample
from sb3_risk.policies import StandardizingExtractor
from sb3_risk.rollouts.callback_support import PERIODIC

#: The shares of training at which the policy is scored. Signals are tested at two early ones, so that a policy that
#: loses one has the time to settle without it.
CHECKS, TESTS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9), (0.2, 0.4)
#: By how many standard errors a signal must help to stay, and an earlier policy must win to be kept.
EVIDENCE = 2
#: Each score takes this share of the budget, within these numbers of episodes.
SCORING_SHARE, EPISODES = 0.005, (60, 2000)
#: A budget under this many times the held-out steps is too short to learn anything by heart.
LEAST_BUDGET = 50
JACKKNIFE_GROUPS = 20


@contextmanager
def holding_out(model: Any, budget: int, callback: BaseCallback) -> Iterator[BaseCallback]:
    """The callback to learn with: `callback`, joined by a `HoldOut` if the model and its env call for one."""
    env = model.env
    source: Any = env.get_attr("dynamics", 0)[0] if env.has_attr("draw_from") and env.has_attr("dynamics") else None
    held_out = getattr(source, "held_out_episodes", 0)
    # As with the warm-up, a much longer run starts afresh and the later calls of a loop do not.
    if model.ignored_signals and (not held_out or budget > 2 * model.lifetime_timesteps):
        model.ignored_signals = ()
    checks = bool(held_out) and budget >= LEAST_BUDGET * held_out * source.horizon
    if not isinstance(model, EpisodicAlgorithm) or not (checks or model.ignored_signals):
        yield callback
        return
    n_episodes = int(np.clip(SCORING_SHARE * budget / source.horizon, *EPISODES))
    hold_out = HoldOut(model, held_out, n_episodes, CHECKS if checks else ())
    try:
        draw_from(env, "rest" if hold_out.can_memorise else "all")
        yield CallbackList([hold_out, callback])
    finally:
        hold_out.hide(*model.ignored_signals)
        draw_from(env, "all")


class HoldOut(BaseCallback):
    """Hides each group of signals that does not help on the held-out data, and ends on the policy that does best there.

    A policy that sees no signal can memorise nothing. It then trains on all the data, and is kept as it ends.

    :param held_out: how many independent episodes the held-out data amount to
    """

    period = 0
    model: EpisodicAlgorithm

    def __init__(self, model: EpisodicAlgorithm, held_out: float, n_episodes: int, checks: Sequence[float]) -> None:
        super().__init__()
        self.model, self._held_out, self._n_episodes = model, held_out, n_episodes
        extractor = model.policy.pi_features_extractor
        self._scaling = extractor.standardize if isinstance(extractor, StandardizingExtractor) else None
        self._signals = getattr(model.observation_space, "signals", {}) if self._scaling else {}
        self._checks = list(checks)
        self._multipliers: list[list[float]] = []
        self._candidates: list[tuple[Sample, dict[str, Any]]] = []

    @property
    def can_memorise(self) -> bool:
        return not self._signals or len(self.model.ignored_signals) < len(self._signals)

    def hide(self, *groups: str) -> None:
        """With a gain of 0 an input is as good as absent, also in a saved model. New statistics restore the gain."""
        for group in groups if self._scaling else ():
            self._scaling.gain[self._signals.get(group, [])] = 0  # type: ignore[union-attr]

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        model = self.model
        self.hide(*model.ignored_signals)
        self._multipliers.append(list(model.objective.multipliers))
        progress = model.collector.n_steps / model.plan.training_budget
        if progress >= 1:
            # The batches that are left judge the limits, which must be on the policy that is kept.
            self._keep_best()
        elif (due := [share for share in self._checks if share <= progress]) and self.can_memorise:
            self._checks = self._checks[len(due) :]
            scores = self._play("held-out")
            if set(due) & set(TESTS):
                scores = self._test_signals(scores)
            if self.can_memorise:
                self._candidates.append((scores, copy.deepcopy(model.policy.state_dict())))
            draw_from(self.training_env, "rest" if self.can_memorise else "all")

    def _on_training_end(self) -> None:
        self.hide(*self.model.ignored_signals)
        self._keep_best()

    def _test_signals(self, scores: Sample) -> Sample:
        """Returns the scores of the policy with the signals that are left."""
        model = self.model
        for group in [group for group in self._signals if group not in model.ignored_signals]:
            lead = self._lead(scores, blind := self._play_with(group, times=0))
            if 0 < lead <= EVIDENCE:
                # Beside a blind policy, the luck of whatever that one holds is noise. A mirror image holds the same
                # on average, and so differs only in its timing.
                lead = max(lead, self._lead(scores, self._play_with(group, times=-1)))
            self.logger.record(f"hold_out/{group}", lead)
            if lead > EVIDENCE:
                continue
            self.hide(group)
            model.ignored_signals, scores, self._candidates = (*model.ignored_signals, group), blind, []
            if isinstance(model.ending, BestWeights):
                # What was learned by heart scored well in training.
                model.ending.forget()
            if group == "features":
                warnings.warn(
                    f"The features did not help on the held-out data ({lead:+.1f} standard errors, where {EVIDENCE} "
                    "are needed), so the policy ignores them. To use them regardless, give the env hold_out=0.",
                    stacklevel=2,
                )
        return scores

    def _keep_best(self) -> None:
        """The last policy, unless an earlier one meets the limits and is clearly better on the held-out data."""
        candidates, self._candidates, policy = self._candidates, [], self.model.policy
        if not candidates:
            return
        last, weights = self._play("held-out"), copy.deepcopy(policy.state_dict())
        # The noise that an earlier policy explored with is no part of what it had learned.
        noise = {name: value for name, value in weights.items() if name == "log_std"}
        for scores, earlier in sorted(candidates, key=lambda candidate: -self._value(candidate[0])):
            if self._lead(scores, last) > EVIDENCE:
                policy.load_state_dict(earlier | noise)
                trained = self._play("rest")
                if all(limit.is_met(trained) for limit in self.model.limits):
                    self.model.sharpening.withheld = 0.0
                    break
        else:
            policy.load_state_dict(weights)
        draw_from(self.training_env, "rest")

    def _play(self, part: str) -> Sample:
        """Every policy meets the same luck."""
        draw_from(self.training_env, part)
        with warnings.catch_warnings(action="ignore"):
            model = self.model
            return evaluate_risk(
                model, self.training_env, self._n_episodes, deterministic=True, seed=model.random_stream
            ).sample

    def _play_with(self, group: str, times: int) -> Sample:
        """On the held-out data, with these signals' distances from their means multiplied."""
        assert self._scaling is not None
        gain = self._scaling.gain.clone()
        self._scaling.gain[self._signals[group]] *= times
        scores = self._play("held-out")
        self._scaling.gain.copy_(gain)
        return scores

    def _value(self, sample: Sample) -> float:
        """The objective, less each limit's violation at the price that training has lately put on it."""
        model, prices = self.model, np.mean(self._multipliers[len(self._multipliers) // 2 :], axis=0)
        violations = [limit.violation(sample) for limit in model.limits]
        return objective_sign(model.risk) * sample.score(model.risk) - prices @ violations

    def _lead(self, first: Sample, second: Sample) -> float:
        """By how many standard errors `first` is better. However many episodes are played, they share the same data."""
        groups = np.arange(first.n_episodes) % JACKKNIFE_GROUPS
        subsets = [groups != group for group in range(JACKKNIFE_GROUPS)]
        leads = [self._value(first.take(subset)) - self._value(second.take(subset)) for subset in subsets]
        error = math.sqrt((JACKKNIFE_GROUPS - 1) * np.var(leads) * (1 + first.n_episodes / self._held_out))
        return float(np.mean(leads) / (error or math.ulp(1)))


# It acts between batches only, so array dynamics need not be replayed to it.
PERIODIC[HoldOut] = "period"


def draw_from(env: VecEnv, part: str) -> None:
    sources = env.get_attr("dynamics")
    if sources[0] is not env.get_attr("dynamics", 0)[0]:
        # These are copies from other processes.
        env.env_method("draw_from", part)
    for source in sources:
        source.draw_from(part)
