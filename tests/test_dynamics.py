"""A user's `Dynamics` cannot corrupt a run, and its mistakes are named."""

import pickle
import random
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats

import sb3_risk_envs
from sb3_risk import RiskPPO, evaluate_risk
from sb3_risk_envs import ArrayEnv, ArrayVectorEnv, Dynamics
from sb3_risk_envs.dynamics import checked_actions
from tests.helpers import small, weights
from tests.test_envs import ARRAY_ENVS


class Walk(Dynamics):
    """A valid random walk, whose parts the tests replace."""

    horizon = 20
    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(3)

    def start(self, n_lanes, rng):
        return {"time": np.zeros(n_lanes, int), "place": self.origin(n_lanes, rng)}

    def origin(self, n_lanes, rng):
        return np.zeros(n_lanes)

    def step(self, state, actions, rng):
        state["time"] += 1
        moves = self.moves(state, actions, rng, len(actions))
        state["place"] += moves
        return self.rewards(state, moves), self.dones(state)

    def moves(self, state, actions, rng, n):
        return actions * rng.normal(size=n)

    def rewards(self, state, moves):
        return moves

    def dones(self, state):
        return state["time"] >= self.horizon

    def observe(self, state):
        return np.column_stack([state["time"], state["place"]]).astype(np.float32)


def walk(**parts):
    return type("Mine", (Walk,), parts)()


def moving(rule, **parts):
    """A walk whose moves are `rule(time, actions, rng, n_lanes)`."""
    return walk(moves=lambda _, state, *rest: rule(state["time"], *rest), **parts)


def rebinds(self, state, actions, rng):
    state = state | {"time": state["time"] + 1}
    return np.zeros(len(actions)), self.dones(state)


class ClockOnSelf(Walk):
    def start(self, n_lanes, rng):
        self.time = 0
        return super().start(n_lanes, rng)

    def dones(self, state):
        self.time += 1
        return np.full(len(state["time"]), self.time >= self.horizon)


class ArrayOnSelf(Walk):
    def start(self, n_lanes, rng):
        self.drift = rng.normal(size=n_lanes)
        return super().start(n_lanes, rng)

    def moves(self, state, actions, rng, n):
        return self.drift * actions


def ends_on_a_fall(self, state):
    return (state["place"] < -2) | (state["time"] >= self.horizon)


def masks_of(rule):
    return walk(action_masks=lambda _, state: rule(len(state["time"])))


OWN_RNG = np.random.default_rng(0)
MISTAKES = {
    "no horizon": (walk(horizon=property()), "horizon is missing"),
    "float horizon": (walk(horizon=20.0), "horizon must be an integer"),
    "zero horizon": (walk(horizon=0), "horizon must be"),
    "integer dones": (walk(dones=lambda _, state: state["time"] // 20), "dones of dtype int"),
    "scalar dones": (walk(dones=lambda _, state: False), "scalar False for dones"),
    "scalar rewards": (walk(rewards=lambda *_: 1.0), "scalar 1.0 for rewards"),
    "column of rewards": (walk(rewards=lambda _, state, moves: moves[:, None]), r"1\) for rewards"),
    "squeezed rewards": (walk(rewards=lambda _, state, moves: moves.squeeze()), "scalar .* for rewards"),
    "scalar in the state": (walk(origin=lambda *_: 0.0), r"scalar 0.0 for state\['place'\]"),
    "short entry": (walk(origin=lambda *_: np.zeros(4)), r"\(4,\) for state\['place'\]"),
    "new entry": (walk(rewards=lambda _, state, moves: state.setdefault("new", moves)), "Create every entry"),
    "nothing returned": (walk(step=lambda *_: None), r"\(rewards, dones\)"),
    "observation shape": (walk(observation_space=spaces.Box(-1, 1, (3,))), "observe gave shape"),
    "observation bounds": (walk(observation_space=spaces.Box(-1, 1, (2,))), "outside observation_space"),
    "integer space": (walk(observation_space=spaces.Box(-99, 99, (2,), int)), "cannot hold"),
    "space as a method": (walk(observation_space=lambda _: None), "@property"),
    "NaN reward": (moving(lambda t, a, rng, n: np.where(t == 13, np.nan, 0)), "NaN or infinite rewards"),
    "NaN observation": (walk(origin=lambda _, n, rng: np.full(n, np.nan)), "NaN or infinite observations"),
    "one step too long": (walk(dones=lambda _, state: state["time"] > 20), "outlast horizon=20"),
    "ends only by choice": (walk(dones=lambda _, state: state["place"] != 0), "outlast horizon=20"),
    "rebinds the state": (walk(step=rebinds), "only rebinds"),
    "clock on self": (ClockOnSelf(), "step depends on something kept on `self`"),
    "array on self": (ArrayOnSelf(), "step depends on something kept on `self`"),
    "global randomness": (moving(lambda t, a, rng, n: np.random.normal(size=n)), "from the `rng` argument"),
    "own generator": (moving(lambda t, a, rng, n: OWN_RNG.random(n) < 0.01), "from the `rng` argument"),
    "unseeded start": (walk(origin=lambda _, n, rng: np.full(n, random.random())), "start gave different"),
    "noisy observe": (walk(observe=lambda _, state: OWN_RNG.random((len(state["time"]), 2))), "observe gave diff"),
    "shared start": (walk(origin=lambda _, n, rng: np.full(n, rng.normal())), "start shares a random draw"),
    "mean action": (moving(lambda t, a, rng, n: rng.normal(size=n) + 0.01 * a.mean()), "affect each other"),
    "mean state": (walk(rewards=lambda _, state, m: state["place"] - state["place"].mean()), "affect each other"),
    "first lane's clock": (moving(lambda t, a, rng, n: a - 1.0 * t[0], dones=ends_on_a_fall), "affect each other"),
    "centred observations": (
        walk(observe=lambda self, state: Walk.observe(self, state) - state["place"].mean()),
        "observe lets lanes affect each other",
    ),
    "one mask for all": (masks_of(lambda n: np.ones(3, bool)), r"shape \(3,\) for masks"),
    "integer masks": (masks_of(lambda n: np.ones((n, 3), int)), "must be bool"),
    "nothing allowed": (masks_of(lambda n: np.zeros((n, 3), bool)), "forbids every action"),
}
SHARED_DRAWS = {
    "plain": lambda t, a, rng, n: np.full(n, rng.normal()),
    "on one action": lambda t, a, rng, n: np.where(a == 2, rng.normal(), 0),
    "with either sign": lambda t, a, rng, n: (a - 1) * rng.normal(),
    "on the last step": lambda t, a, rng, n: rng.normal(size=n) + (t == 20) * rng.normal(),
    "on a middle step": lambda t, a, rng, n: rng.normal(size=n) + (t == 11) * rng.normal(),
    "faint": lambda t, a, rng, n: rng.normal(size=n) + 0.001 * rng.normal(),
    "a scale": lambda t, a, rng, n: rng.normal(size=n) * rng.uniform(1, 2),
    "a rare crash": lambda t, a, rng, n: rng.normal(size=n) - (rng.exponential(size=n) if rng.random() < 1e-3 else 0),
    "one per asset": lambda t, a, rng, n: rng.standard_normal(3)[a],
    "the first of many": lambda t, a, rng, n: a * rng.normal(size=n)[0],
}
MISTAKES |= {f"shared draw: {name}": (moving(rule), "step shares a random draw") for name, rule in SHARED_DRAWS.items()}


@pytest.mark.parametrize("name", MISTAKES)
def test_each_mistake_is_named_on_first_use(name):
    dynamics, message = MISTAKES[name]
    with pytest.raises(ValueError, match=message):
        ArrayVectorEnv(dynamics, 2).reset(seed=0)


def poisson_jumps(t, a, rng, n):
    counts = rng.poisson(0.01 * (1 + a))
    return np.bincount(np.repeat(np.arange(n), counts), rng.normal(size=counts.sum()), n)


def rejection(t, a, rng, n):
    moves = rng.normal(size=n)
    while (redraw := np.abs(moves) > 1 + a).any():
        moves[redraw] = rng.normal(size=redraw.sum())
    return moves


def pooled_rejection(t, a, rng, n):
    pool = rng.normal(size=4 * n + 50)
    return pool[pool > 0][:n]


VALID_MOVES = {
    "deterministic": lambda t, a, rng, n: 0.1 * a * t,
    "rare event": lambda t, a, rng, n: -1e6 * (rng.random(n) < 1e-4),
    "Poisson jumps": poisson_jumps,
    "rejection": rejection,
    "pooled rejection": pooled_rejection,
    "a total, scattered": lambda t, a, rng, n: np.bincount(rng.integers(n, size=rng.poisson(0.5 * n)), minlength=n),
    "a loop": lambda t, a, rng, n: np.array([rng.normal() if each else 0 for each in a]),
    "a child seed": lambda t, a, rng, n: np.random.default_rng(rng.integers(2**32)).normal(size=n),
    "a spawned child": lambda t, a, rng, n: poisson_jumps(t, a, rng.spawn(1)[0], n),
    "scipy": lambda t, a, rng, n: stats.t.rvs(3, size=n, random_state=rng),
    "correlated assets": lambda t, a, rng, n: rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], n).sum(axis=1),
    "a bootstrap": lambda t, a, rng, n: rng.choice([-1.0, 0.0, 5.0], n, p=[0.5, 0.49, 0.01]),
}


@pytest.mark.parametrize("dones", [Walk.dones, ends_on_a_fall])
@pytest.mark.parametrize("name", VALID_MOVES)
def test_valid_dynamics_raise_no_alarm(name, dones):
    sb3_risk_envs.check_dynamics(moving(VALID_MOVES[name], dones=dones))


@pytest.mark.parametrize("name", ARRAY_ENVS)
def test_our_own_dynamics_pass(name):
    sb3_risk_envs.check_dynamics(gym.make(name, **ARRAY_ENVS[name]).unwrapped.dynamics)


@dataclass
class Counted(Walk):
    """Unhashable, and counts the calls to its step."""

    horizon: int = 50_000
    calls: int = 0

    def rewards(self, state, moves):
        self.calls += 1
        return moves


def test_the_check_is_short_runs_once_and_leaves_no_trace():
    dynamics, env = Counted(), ArrayEnv(Counted())
    ArrayEnv(dynamics).reset()
    calls = dynamics.calls
    ArrayVectorEnv(dynamics, 3).reset()
    assert 0 < calls == dynamics.calls < 500
    assert vars(pickle.loads(pickle.dumps(dynamics))).keys() == {"horizon", "calls"}
    env.reset(seed=7)
    assert env.step(1)[1] == np.random.default_rng(7).normal()


def play(env, n_steps):
    env.reset(seed=0)
    return [env.step(np.ones(env.num_envs, int)) for _ in range(n_steps)]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"rewards": lambda _, state, moves: moves if state["time"].max() < 300 else 0.0}, "scalar 0.0 for rewards"),
        ({"dones": lambda _, state: state["time"] > 400}, "outlast horizon=400"),
        ({"moves": lambda _, state, a, rng, n: (state["time"] == 400) * rng.normal()}, "shares a random draw"),
    ],
)
def test_late_mistakes_are_named_too(parts, message):
    with pytest.raises(ValueError, match=message):
        play(ArrayVectorEnv(walk(horizon=400, **parts), 2), 400)
    with pytest.raises(ValueError, match=message):
        sb3_risk_envs.check_dynamics(walk(horizon=400, **parts))


class Tidy(Dynamics):
    """Pays the sum so far of action − 1."""

    horizon, observation_space, action_space = 3, spaces.Box(-9, 9, (1,)), spaces.Discrete(3)

    def start(self, n_lanes, rng):
        return {"time": np.zeros(n_lanes), "sum": np.zeros(n_lanes), "seen": np.zeros((n_lanes, 1), np.float32)}

    def step(self, state, actions, rng):
        state["time"] += 1
        state["sum"] += actions - 1
        state["seen"] += 1
        return state["sum"].copy(), state["time"] >= 3

    def observe(self, state):
        return state["seen"].copy()


class ReturnsItsState(Tidy):
    def step(self, state, actions, rng):
        return state["sum"], super().step(state, actions, rng)[1]

    def observe(self, state):
        return state["seen"]


class ChangesItsActions(Tidy):
    def step(self, state, actions, rng):
        actions -= 1
        return super().step(state, actions + 1, rng)


class KeepsItsStart(Tidy):
    def __init__(self):
        self.starts = {}

    def start(self, n_lanes, rng):
        return self.starts.setdefault(n_lanes, super().start(n_lanes, rng))


class OneArrayTwice(Tidy):
    def start(self, n_lanes, rng):
        return super().start(n_lanes, rng) | dict.fromkeys(["time", "sum"], np.zeros(n_lanes))


class ReadOnly(Tidy):
    def start(self, n_lanes, rng):
        return super().start(n_lanes, rng) | {"sum": np.broadcast_to(0.0, n_lanes)}


every_careless = pytest.mark.parametrize(
    "careless", [ReturnsItsState, ChangesItsActions, KeepsItsStart, OneArrayTwice, ReadOnly]
)


@every_careless
def test_shared_arrays_change_no_episode(careless):
    single, actions = ArrayEnv(careless()), np.array([2])
    for _ in range(2):
        steps = [(single.reset()[0], 0), *(single.step(actions)[:2] for _ in range(3))]
        assert [(seen[0], reward) for seen, reward in steps] == [(0, 0), (1, 1), (2, 2), (3, 3)]
    vector = ArrayVectorEnv(careless(), 1)
    vector.reset()
    steps = [vector.step(actions) for _ in range(7)]
    assert [step[0].item() for step in steps] == [step[1].item() for step in steps] == [1, 2, 3, 0, 1, 2, 3]


@every_careless
def test_shared_arrays_change_no_training(careless):
    models = [small(RiskPPO, ArrayEnv(each())).learn(200) for each in (Tidy, careless)]
    th.testing.assert_close(*map(weights, models), atol=0, rtol=0)


def test_a_shared_draw_stops_training_and_evaluation():
    with pytest.raises(ValueError, match="shares a random draw"):
        small(RiskPPO, ArrayEnv(moving(SHARED_DRAWS["plain"]))).learn(1000)
    with pytest.raises(ValueError, match="shares a random draw"):
        evaluate_risk(lambda _: 0, ArrayEnv(moving(SHARED_DRAWS["plain"])), 100)


def test_an_entry_that_starts_as_integers_keeps_its_fractions():
    def step(self, state, actions, rng):
        state.update(time=state["time"] + 1, place=state["place"] + 0.5)
        return state["place"], self.dones(state)

    env = ArrayVectorEnv(walk(origin=lambda _, n, rng: np.zeros(n, int), step=step), 2)
    assert [rewards[0] for _, rewards, *_ in play(env, 3)] == [0.5, 1, 1.5]


class TakesTurns(Tidy):
    """Forbids the action whose number is the time, and everything once the episode is over."""

    def action_masks(self, state):
        return (np.arange(3) != state["time"][:, None]) & (state["time"][:, None] < 3)


def test_the_views_have_masks_only_if_the_dynamics_has():
    assert not any(hasattr(env, "action_masks") for env in (ArrayEnv(Tidy()), ArrayVectorEnv(Tidy(), 2)))
    single, vector = ArrayEnv(TakesTurns()), ArrayVectorEnv(TakesTurns(), 2)
    single.reset()
    vector.reset()
    for time, allowed in enumerate(~np.eye(3, dtype=bool)):
        np.testing.assert_array_equal([single.action_masks(), *vector.action_masks()], [allowed] * 3)
        single.step((time + 1) % 3)
        vector.step([(time + 1) % 3] * 2)
    assert vector.action_masks().all()


def test_training_and_evaluation_play_no_forbidden_action():
    class Strict(TakesTurns):
        def step(self, state, actions, rng):
            assert (actions != state["time"]).all()
            return super().step(state, actions, rng)

    evaluate_risk(small(RiskPPO, ArrayEnv(Strict())).learn(500), ArrayEnv(Strict()), 100)


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (spaces.Discrete(2, start=1), 2, [0, 1.5, np.nan, "1"]),
        (spaces.MultiDiscrete([[2, 3]]), [[1, 2]], [[[2, 1]], [[-1, 0]], [1]]),
        (spaces.MultiBinary(2), [True, False], [[2, 0], [0.5, 0]]),
    ],
)
def test_discrete_actions_of_every_kind(space, good, bad):
    np.testing.assert_array_equal(checked_actions(good, space, 1), [good])
    for action in bad:
        with pytest.raises(ValueError, match="Expected 1 action"):
            checked_actions(action, space, 1)
    sb3_risk_envs.check_dynamics(moving(lambda t, a, rng, n: a.reshape(n, -1).sum(axis=1), action_space=space))
