"""The checks in their order, and those that replay a step."""

import numpy as np

from sb3_risk_envs.checker.independence import (
    UNSEEDED,
    Outcome,
    check_start_independence,
    check_step_independence,
    copied,
    lanes_for_a_test,
    lanes_interact,
    play_step,
    same,
)
from sb3_risk_envs.checker.walk import Step, take_walk
from sb3_risk_envs.dynamics import State, take
from sb3_risk_envs.rules import Rules

ON_SELF = (
    "depends on something kept on `self` or in a global. One object plays many episodes at once, so keep all that "
    "changes in `state`, and take the number of lanes from the arguments."
)


def check_episodes(rules: Rules, n_steps: int) -> None:
    """Check the first `n_steps` of an episode. Each test relies on those before it to name the right cause."""
    rng = np.random.default_rng(0)
    walk = take_walk(rules, n_steps, rng)
    first = walk.steps[0].state
    for step in walk.steps:
        _check_replay(rules, step)
    if not walk.all_ended and not walk.state_changed:
        raise rules.mistake(
            "step",
            "never changes the state, so episodes outlast the horizon. Change it in place, as in "
            '`state["time"] += 1`: `state = ...` only rebinds the name.',
        )
    if not walk.all_ended and n_steps == rules.dynamics.horizon:
        raise rules.overrun()
    check_start_independence(rules, lanes_for_a_test(first), rng)
    for step in walk.steps:
        for method in ["observe", "action_masks"] if rules.masked else ["observe"]:
            _check_view(rules, method, step.state)
        check_step_independence(rules, step.state, rng, first if walk.some_ended_early else None)
        # Shapes that NumPy squeezes go wrong only on a single lane.
        play_step(rules, take(step.state, np.arange(1)), step.actions[:1], rng)


def _check_replay(rules: Rules, step: Step) -> None:
    """A step must come out the same after other episodes have been started."""

    def replay() -> Outcome:
        rules.start(1, np.random.default_rng(0))
        try:
            return play_step(rules, step.state, step.actions, np.random.default_rng(step.seed))
        except (ValueError, IndexError) as error:
            raise rules.mistake("step", ON_SELF) from error

    if not same(step.outcome, outcome := replay()):
        raise rules.mistake("step", ON_SELF if same(outcome, replay()) else UNSEEDED)


def _check_view(rules: Rules, method: str, state: State) -> None:
    """A row of the observations or masks must follow from that row of the state."""
    view, looked_at = getattr(rules, method), copied(state)
    together = view(looked_at)
    if not same(state, looked_at):
        raise rules.mistake(method, "changes the state. Only step may do that.")
    if not np.array_equal(together, view(looked_at), equal_nan=True):
        raise rules.mistake(method, f"{UNSEEDED} Draw any noise in step, and keep it in `state`.")
    for lane in (0, -1):
        alone = view(take(state, np.array([lane])))[0].astype(float)
        # Sums in float32 are rounded differently for different numbers of rows.
        if not np.allclose(alone, together[lane], rtol=1e-4, atol=1e-5 * np.abs(alone).max(), equal_nan=True):
            raise lanes_interact(rules, method, "its result")
