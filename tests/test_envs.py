import itertools
import math
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.box2d.lunar_lander import heuristic
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

from sb3_risk import evaluate_risk, make_batched_env
from sb3_risk.measures import CVaR, GiniDeviation
from sb3_risk_envs import AmericanOption, ArrayEnv, ExactOption, Hedging, Portfolio

PRICES = pd.DataFrame(np.exp(np.random.default_rng(0).normal(0, 0.01, (200, 3)).cumsum(0)))
ARRAY_ENVS = {"Portfolio-v0": {}, "AmericanOption-v0": {}, "Hedging-v0": {}, "Allocation-v0": {"prices": PRICES}}
SECOND_OPTION = {"initial_price": 1.25, "call_strike": 1.5}


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("name", [*ARRAY_ENVS, "RiskyLunarLander-v0"])
def test_both_checkers_pass(name):
    for env_id in (name, f"sb3_risk/{name}"):
        gymnasium_check(gym.make(env_id, **ARRAY_ENVS.get(name, {})).unwrapped, skip_render_check=True)
        sb3_check(gym.make(env_id, **ARRAY_ENVS.get(name, {})))


@pytest.mark.parametrize("name", ARRAY_ENVS)
def test_the_three_views_agree(name):
    single, vector = gym.make(name, **ARRAY_ENVS[name]), gym.make_vec(name, 1, **ARRAY_ENVS[name])
    batched = make_batched_env(name, 1, ARRAY_ENVS[name], seed=3)
    first = single.reset(seed=3)[0]
    np.testing.assert_array_equal([[first], [first]], [vector.reset(seed=3)[0], batched.reset()])
    single.action_space.seed(0)
    done, total = False, 0
    while not done:
        action = single.action_space.sample()
        observation, reward, done, truncated, _ = single.step(action)
        from_vector, (_, rewards, dones, infos) = vector.step(np.array([action])), batched.step(np.array([action]))
        np.testing.assert_array_equal(from_vector[0], [observation])
        assert (reward, done, truncated) == (from_vector[1], from_vector[2], False) == (rewards, dones, False)
        total += reward
    np.testing.assert_array_equal(infos[0]["terminal_observation"], observation)
    assert infos[0]["episode"]["r"] == total
    restarted, reward, *_ = vector.step(np.array([action]))
    np.testing.assert_array_equal(restarted, [single.reset()[0]])
    assert reward == 0


def test_the_envs_need_neither_torch_nor_sb3():
    code = "import sys, gymnasium, sb3_risk_envs; gymnasium.make('Portfolio-v0'); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_neighbouring_seeds_share_no_lane():
    totals = []
    for seed in (0, 1):
        env = make_batched_env("Portfolio-v0", 8)
        env.seed(seed)
        env.reset()
        totals.append(set(sum(env.step(np.ones(8))[1] for _ in range(50))))
    assert not totals[0] & totals[1]


@pytest.mark.parametrize(
    ("invest_from", "table"),
    [("cash", [(12.24, 4.15), (10.86, 4.59), (8.83, 3.28)]), ("wealth", [(16.02, 5.09), (12.88, 5.54), (10.52, 3.88)])],
)
def test_portfolio_fixed_policies(invest_from, table):
    market = Portfolio(invest_from=invest_from)
    policies = [market.always_invest, market.invest_when_high, lambda rows: np.random.randint(2, size=len(rows))]
    for policy, expected in zip(policies, table, strict=True):
        returns = evaluate_risk(policy, ArrayEnv(market), 60_000, batched=True, seed=0).returns
        assert (returns.mean(), returns.std()) == pytest.approx(expected, abs=0.07)


def test_portfolio_by_hand():
    env = gym.make("Portfolio-v0", maturity=2, low_rate=2.0, liquid_rate=1.0, p_default=1.0, observe_progress=False)
    env.reset(seed=0)
    observation, reward, *_ = env.step(1)
    np.testing.assert_allclose(observation, [80 / 120, 0, 40 / 120, 0])
    assert [reward, env.step(0)[1], env.step(0)[1]] == pytest.approx(np.log([120 / 100, 160 / 120, 80 / 160]))


@pytest.mark.parametrize(
    ("kwargs", "table"),
    [
        ({}, [0.408400, 0.368556, 0.321131, 0.319085, 0.258342]),
        (SECOND_OPTION, [0.295252, 0.241988, 0.180752, 0.183440, 0.104214]),
    ],
)
def test_option_optima(kwargs, table):
    exact = ExactOption(AmericanOption(**kwargs))
    found = [exact.best_mean(), *map(exact.best_mean_variance, (1, 5)), exact.best_mean_gini(1), exact.best_cvar(0.25)]
    assert found == pytest.approx(table, abs=5e-7)


def test_option_optima_under_limits():
    exact = ExactOption(AmericanOption())
    assert exact.best_mean_with_cvar(0.25, 0.25) == pytest.approx(0.3484, abs=5e-5)
    assert exact.best_mean_with_std(0.1) == pytest.approx(0.3675, abs=5e-5)
    with pytest.raises(ValueError, match="No policy"):
        exact.best_mean_with_cvar(0.25, 0.3)


def test_option_optima_against_every_policy_on_a_small_lattice():
    exact = ExactOption(AmericanOption(horizon=4, put_strike=1.1, up=1.3, down=0.85, p_up=0.4, discount=0.97))
    found = [exact.distribution(lambda _, stops=stops: stops) for stops in itertools.product((0, 1), repeat=10)]
    for aversion in (0.5, 3, 20):
        assert exact.best_mean_variance(aversion) == pytest.approx(
            max(d.mean() - aversion * d.variance() for d in found)
        )
    assert exact.best_cvar(0.6) == pytest.approx(max(d.cvar(0.6) for d in found))
    assert exact.best_mean_gini(1) == pytest.approx(max(d.mean() - d.gini_deviation() for d in found))


@pytest.mark.parametrize(("spot", "price"), [(36, 4.478), (40, 2.314), (44, 1.110)])
def test_longstaff_and_schwartz_puts(spot, price):
    """Their table 1. The lattice has only their 50 exercise dates, so its own error is about a cent."""
    up, growth = math.exp(0.2 / math.sqrt(50)), math.exp(0.06 / 50)
    option = AmericanOption(50, spot, 40, None, up, 1 / up, (growth - 1 / up) / (up - 1 / up), 1 / growth)
    assert ExactOption(option).best_mean() == pytest.approx(price, abs=0.012)


def test_exact_distribution_matches_play_and_ties_exactly():
    def exercise(observations):
        return 0.4 * np.abs(observations[:, 0]).clip(0, 1)

    def policy(rows):
        return (np.random.random(len(rows)) < exercise(rows)).astype(int)

    exact = ExactOption(AmericanOption()).distribution(exercise)
    returns = evaluate_risk(policy, "AmericanOption-v0", 100_000, batched=True, seed=0).returns
    assert len(exact.returns) == 41
    assert set(returns) <= set(exact.returns)
    sampled = [returns.mean(), returns.var(), GiniDeviation()(returns), CVaR(0.25)(returns)]
    assert sampled == pytest.approx(
        [exact.mean(), exact.variance(), exact.gini_deviation(), exact.cvar(0.25)], abs=0.004
    )


@pytest.mark.parametrize(("option_type", "holdings", "payoff"), [("call", [0.5, 0.8], 0), ("put", [-0.5, -0.8], 5)])
def test_hedging_rewards_sum_to_the_final_pnl(option_type, holdings, payoff):
    env = gym.make(
        "Hedging-v0", paths=[[20, 22, 19]], initial_price=100, maturity=1, cost=0.01, option_type=option_type
    )
    env.reset(seed=0)
    total = sum(env.step([holding])[1] for holding in holdings)
    # At the money with no interest, both premiums are S·(2Φ(σ/2) − 1).
    premium = 100 * math.erf(0.1 / math.sqrt(2))
    assert total == pytest.approx(premium + holdings[0] * 10 - holdings[1] * 15 - 0.01 * (50 + 0.3 * 110) - payoff)


def test_delta_hedging_error_follows_its_asymptote():
    """std ≈ √(π/4)·vega·σ/√n (Kamal and Derman 1999)."""
    market = Hedging(horizon=200)
    returns = evaluate_risk(market.delta_hedge, ArrayEnv(market), 5000, seed=0).returns
    vega = 100 * math.sqrt(market.maturity / (2 * math.pi))
    assert returns.std() == pytest.approx(math.sqrt(math.pi / 4) * vega * 0.2 / math.sqrt(200), rel=0.06)
    assert returns.mean() == pytest.approx(0, abs=0.01)


def test_the_band_beats_delta_under_costs_and_delta_beats_nothing():
    market = Hedging(cost=0.005)
    policies = (market.no_hedge, market.delta_hedge, market.whalley_wilmott)
    scores = [evaluate_risk(policy, ArrayEnv(market), seed=0).score(CVaR(0.05)) for policy in policies]
    assert scores == sorted(scores)


def test_lander_differs_from_gymnasiums_only_on_a_right_landing():
    sides = set()
    for seed in range(8):
        risky, plain = gym.make("RiskyLunarLander-v0"), gym.make("LunarLander-v3")
        observation, done = (risky.reset(seed=seed), plain.reset(seed=seed))[0][0], False
        while not done:
            action = heuristic(plain.unwrapped, observation)
            observation, reward, terminated, truncated, info = risky.step(action)
            done = terminated or truncated
            gambled = info["landed"] and info["side"] == "right"
            assert (reward != plain.step(action)[1]) == gambled
        sides.add((info["landed"], info["side"]))
    assert {(True, "left"), (True, "right")} <= sides


def test_a_missing_box2d_names_the_install_command():
    code = "import sys, gymnasium; sys.modules['Box2D'] = None; gymnasium.make('sb3_risk_envs:RiskyLunarLander-v0')"
    assert (
        "needs Box2D: pip install"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("Portfolio-v0", {"p_default": 1.5}),
        ("Portfolio-v0", {"horizon": 0}),
        ("Portfolio-v0", {"horizon": 10**9}),
        ("Portfolio-v0", {"invest_from": "loan"}),
        ("Portfolio-v0", {"invest_fraction": 1}),
        ("AmericanOption-v0", {"up": 0.5}),
        ("AmericanOption-v0", {"p_up": math.nan}),
        ("AmericanOption-v0", {"put_strike": None, "call_strike": None}),
        ("Hedging-v0", {"paths": [[1, -1]]}),
        ("Hedging-v0", {"paths": [[1, 2], [3, 4]], "strike": 2}),
        ("Hedging-v0", {"volatility": 0}),
        ("Allocation-v0", {"prices": None}),
        ("RiskyLunarLander-v0", {"noise_std": -1}),
    ],
)
def test_impossible_parameters_are_named(env_id, kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        gym.make(env_id, **kwargs)


def test_an_action_outside_the_space_is_refused():
    env = gym.make("Portfolio-v0").unwrapped
    env.reset()
    with pytest.raises(ValueError, match="Discrete"):
        env.step(2)


def test_the_landers_exhaust_does_not_pile_up_between_renders():
    env = gym.make("RiskyLunarLander-v0", render_mode="rgb_array")
    env.reset(seed=0)
    for _ in range(40):
        env.step(2)
    assert 0 < len(env.unwrapped.particles) < 20


@pytest.mark.parametrize("name", ARRAY_ENVS)
@pytest.mark.parametrize("limit", [1, 3, -1])
def test_make_vec_truncates_as_single_envs_do(name, limit):
    kwargs = ARRAY_ENVS[name] | {"horizon": 3 if limit < 3 else 5, "max_episode_steps": limit, "render_mode": None}
    ours, theirs = gym.make_vec(name, 1, **kwargs), gym.make_vec(name, 1, "sync", **kwargs)
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    actions = np.zeros(ours.action_space.shape, ours.action_space.dtype)
    for _ in range(9):
        np.testing.assert_equal(ours.step(actions)[:4], theirs.step(actions)[:4])


def test_evaluation_keeps_a_vector_envs_time_limit():
    env = gym.make_vec("Portfolio-v0", 4, max_episode_steps=3, disable_env_checker=True)
    assert set(evaluate_risk(lambda _: 1, env, 20).lengths) == {3}


def test_a_reset_mask_restarts_only_its_lanes():
    env = gym.make_vec("AmericanOption-v0", 2, horizon=4)
    env.reset(seed=0)
    env.step([0, 0])
    assert env.reset(options={"reset_mask": np.array([True, False])})[0][:, 1].tolist() == [0, 0.25]


@pytest.mark.parametrize("make", [gym.make, gym.make_vec])
@pytest.mark.parametrize("name", ["Portfolio-v0", "sb3_risk/AmericanOption-v0", "Hedging-v0"])
def test_a_spec_survives_json(make, name):
    env = make(name, horizon=7, max_episode_steps=3)
    again = make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert (again.spec, again.unwrapped.dynamics.horizon) == (env.spec, 7)


def test_the_declared_gymnasium_is_one_whose_autoreset_mode_we_can_read():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert "gymnasium>=1.4,<2" in project["dependencies"]
