"""Plays episodes at random, and keeps the steps that deserve a closer look."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_risk_envs.checker.draws import WatchedGenerator, random_actions
from sb3_risk_envs.checker.independence import WIDE_BYTES, Outcome, copied, is_wide, outcome_of, same
from sb3_risk_envs.dynamics import State, take
from sb3_risk_envs.rules import Rules

N_LANES = 31
USUAL_STEPS = {1, 2, 3, 4, 8, 16, 64, 256}
MOST_STEPS_KEPT = 64
#: More draws than this in one step are taken for a loop over the lanes.
FEW_DRAWS = 12


class Step(NamedTuple):
    state: State
    actions: np.ndarray
    seed: int
    outcome: Outcome


@dataclass
class Walk:
    steps: list[Step] = field(default_factory=list)
    state_changed: bool = False
    some_ended_early: bool = False
    all_ended: bool = False


def take_walk(rules: Rules, n_steps: int, rng: np.random.Generator) -> Walk:
    """An ended episode gives its lane to a copy of a running one, so that late steps are reached."""
    walk, state = Walk(), rules.start(N_LANES, rng)
    narrow, cheap_to_observe = not is_wide(state), math.prod(rules.observation_space.shape) <= WIDE_BYTES
    for time in range(1, n_steps + 1):
        usual = time in (1, n_steps) or (narrow and time in USUAL_STEPS)
        if usual or cheap_to_observe:
            _check_observations(rules, state)
        actions, watched = random_actions(rules, state, rng), WatchedGenerator(time)
        before = copied(state) if usual or narrow else None
        rewards, dones = rules.step(state, actions, watched)
        if not np.isfinite(rewards).all():
            raise _not_finite(rules, "step", "rewards")

        some_ended, walk.all_ended = bool(dones.any()), bool(dones.all())
        if before is not None:
            walk.state_changed = walk.state_changed or not same(before, state)
            not_per_lane = len(watched.sizes) <= FEW_DRAWS and any(size % N_LANES for size in watched.sizes)
            first_ending = some_ended and not walk.some_ended_early
            if usual or walk.all_ended or first_ending or (not_per_lane and len(walk.steps) < MOST_STEPS_KEPT):
                walk.steps.append(Step(before, actions, time, outcome_of(copied(state), rewards, dones)))
        if walk.all_ended:
            # The last observation of an episode is shown too, but nothing acts on its values.
            rules.observe(state)
            break
        if some_ended:
            walk.some_ended_early = True
            state = take(state, np.resize(np.flatnonzero(~dones), N_LANES))
    return walk


def _check_observations(rules: Rules, state: State) -> None:
    space, observations = rules.observation_space, rules.observe(state)
    dtype = observations.dtype
    if dtype.kind != "f" and not np.array_equal(observations, rules.dynamics.observe(state)):
        raise rules.mistake("observe", f"gave values that {space} cannot hold. Make observation_space a float32 Box.")
    if not np.isfinite(observations).all():
        raise _not_finite(rules, "observe", "observations")
    if isinstance(space, spaces.Box):
        inside = bool(((observations >= space.low.astype(dtype)) & (observations <= space.high.astype(dtype))).all())
    else:
        inside = all(map(space.contains, observations))
    if not inside:
        raise rules.mistake(
            "observe",
            f"gave values from {observations.min():g} to {observations.max():g}, some outside observation_space, "
            f"which is {space}. Widen the space.",
        )


def _not_finite(rules: Rules, method: str, what: str) -> ValueError:
    return rules.mistake(method, f"gave NaN or infinite {what}. Look for a division by zero, or a log or root of ≤ 0.")
