"""Tests that lanes share no random draw and do not affect each other.

Each plays the same lanes twice. If they are independent episodes, a lane's outcome is as likely to be higher the
second time as lower, however the rule spends its random numbers. So a sign test needs to know nothing of the rule.
"""

from collections.abc import Callable

import numpy as np

from sb3_risk_envs.checker.draws import MOST_BENT, WatchedGenerator, random_actions
from sb3_risk_envs.dynamics import State, count_lanes, put, take
from sb3_risk_envs.rules import Rules

Outcome = dict[str, np.ndarray]

#: Chance gives this many standard deviations less than once in 10¹³ tests.
ALARM = 8
MOST_COLUMNS = 32
#: Lanes larger than this get fewer and smaller tests.
WIDE_BYTES = 4096
UNSEEDED = (
    "gave different results for the same seed. Take all randomness from the `rng` argument of start and step, "
    "not from np.random or a generator of your own, and keep nothing that changes on `self`."
)


def is_wide(state: State) -> bool:
    return sum(values[:1].nbytes for values in state.values()) > WIDE_BYTES


def lanes_for_a_test(state: State) -> int:
    """A prime, so that no other length is mistaken for it."""
    return 151 if is_wide(state) else 1021


def copied(state: State) -> State:
    return {name: np.array(values) for name, values in state.items()}


def play_step(rules: Rules, state: State, actions: np.ndarray, rng: np.random.Generator) -> Outcome:
    """All that a step leads to. `state` is left as it was."""
    after = copied(state)
    return outcome_of(after, *rules.step(after, actions, rng))


def outcome_of(after: State, rewards: np.ndarray, dones: np.ndarray) -> Outcome:
    return {"rewards": rewards, "dones": dones} | _labelled(after)


def same(first: Outcome, second: Outcome) -> bool:
    """Whether they agree to within rounding."""
    return not any(_signs(values, second[name]).any() for name, values in first.items())


def check_start_independence(rules: Rules, n_lanes: int, rng: np.random.Generator) -> None:
    _check_draws(rules, "start", lambda generator: _labelled(rules.start(n_lanes, generator)), rng, n_tries=4)


def check_step_independence(rules: Rules, state: State, rng: np.random.Generator, younger: State | None = None) -> None:
    """`younger` holds lanes of new episodes, if those can be played beside the lanes of `state`."""
    many = take(state, np.arange(lanes_for_a_test(state)) % count_lanes(state))
    actions = random_actions(rules, many, rng)
    _check_draws(rules, "step", lambda generator: play_step(rules, many, actions, generator), rng, n_tries=1)
    for neighbours in [state] if younger is None else [state, younger]:
        _check_neighbours(rules, many, actions, neighbours, rng)


def _check_draws(
    rules: Rules, method: str, play: Callable[[np.random.Generator], Outcome], rng: np.random.Generator, n_tries: int
) -> None:
    for seed in rng.integers(2**62, size=n_tries).tolist():
        low, high = WatchedGenerator(seed, bend=-1), WatchedGenerator(seed, bend=1)
        first, second = play(low), play(high)
        if all(size > MOST_BENT for size in low.sizes) and not same(first, second):
            raise rules.mistake(method, UNSEEDED)
        moved = _moved_together(first, play(WatchedGenerator(seed + 1, bend=1)))
        # On one seed each lane keeps its own noise, and the faintest shared draw shows.
        if not moved and low.sizes == high.sizes and any(size <= MOST_BENT for size in low.sizes):
            moved = _moved_together(first, second)
        if moved and not same(first, play(WatchedGenerator(seed, bend=-1))):
            raise rules.mistake(method, UNSEEDED)
        if moved:
            size = "n_lanes" if method == "start" else "len(actions)"
            raise rules.mistake(
                method,
                f"shares a random draw across lanes, which shows in {moved}. Each lane is an episode of its own, so "
                f"draw a number for each, as in rng.normal(size={size}), and use no mean over lanes or the like, "
                "by which they affect each other.",
            )


def _check_neighbours(
    rules: Rules, state: State, actions: np.ndarray, neighbours: State, rng: np.random.Generator
) -> None:
    """Copies of one lane must fare alike among more copies, and among other lanes."""
    n_lanes, seed = len(actions), rng.integers(2**62)
    lane, middle = np.full(n_lanes, rng.integers(n_lanes)), np.arange(n_lanes // 4, n_lanes - n_lanes // 4)
    copies = take(state, lane)
    mixed = take(neighbours, rng.integers(count_lanes(neighbours), size=n_lanes))
    mixed_actions = random_actions(rules, mixed, rng)
    mixed_actions[middle] = actions[lane[0]]
    put(mixed, middle, take(copies, middle))
    alike = play_step(rules, copies, actions[lane], np.random.default_rng(seed))
    among_others = play_step(rules, mixed, mixed_actions, np.random.default_rng(seed))
    if moved := _moved_together(take(alike, middle), take(among_others, middle)):
        raise lanes_interact(rules, "step", moved)


def lanes_interact(rules: Rules, method: str, what: str) -> ValueError:
    return rules.mistake(
        method,
        f"lets lanes affect each other, which shows in {what}. Compute each row from that row alone: look for a mean, "
        "sum, max, any or all without axis=1, or an index such as [0].",
    )


def _moved_together(first: Outcome, second: Outcome) -> str | None:
    """The name of something whose level or spread changed the same way in too many lanes for chance."""
    for name in first:
        if first[name].dtype.kind not in "biuf":
            continue
        pair = np.stack([_some_columns(first[name]), _some_columns(second[name])])
        with np.errstate(all="ignore"):
            levels = _signs(*pair)
            if not levels.any():
                continue
            spreads = np.sign(np.subtract(*np.abs(pair - pair.mean(axis=(0, 1), dtype=float)))) * (levels != 0)
        if any((signs.sum(axis=0) ** 2 > ALARM**2 * np.abs(signs).sum(axis=0)).any() for signs in (levels, spreads)):
            return name
    return None


def _signs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """1 or −1 where `first` is higher or lower by more than rounding, and 0 elsewhere."""
    with np.errstate(all="ignore"):
        if first.dtype.kind != "f":
            return (first > second).astype(np.int8) - (first < second)
        gap, rounding = first - second, 100 * np.finfo(first.dtype).eps * np.abs(first)
        return (gap > rounding).astype(np.int8) - (gap < -rounding)


def _some_columns(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(len(values), -1)
    if rows.shape[1] <= MOST_COLUMNS:
        return rows
    return rows[:, np.linspace(0, rows.shape[1] - 1, MOST_COLUMNS).astype(int)]


def _labelled(state: State) -> Outcome:
    return {f"state[{name!r}]": values for name, values in state.items()}
