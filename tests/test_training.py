"""What every algorithm promises, and whether the defaults learn."""

import math
import threading
import warnings

import gymnasium as gym
import joblib
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import PPO

from benchmarks.problems import HiddenDebt, Insurance, Markowitz
from benchmarks.scoring import exact_distribution
from sb3_risk import (
    MVP,
    R2PG,
    GiniPG,
    Limit,
    MeanVarPG,
    ObserveProgress,
    RiskPG,
    RiskPPO,
    TamarPG,
    VecObserveProgress,
    make_batched_env,
)
from sb3_risk.learning.critic import Critic
from sb3_risk.measures import CVaR, Mean, MeanGini, MeanVariance, RiskMeasure, Std
from sb3_risk.rollouts.buffer import EpisodeBuffer
from sb3_risk.threads import threads_for
from sb3_risk_envs import AmericanOption, ArrayEnv, ExactOption
from tests.helpers import EPISODIC, Batches, Scripted, every_algorithm, every_episodic, small, weights

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SHORT_OPTION = AmericanOption(horizon=8)


@every_episodic
@pytest.mark.parametrize(
    "action_space",
    [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(2, 5, (2, 2))],
    ids=str,
)
def test_action_spaces(algorithm, action_space):
    env = Scripted(noise=1, action_space=action_space)
    model = small(algorithm, env)
    before = weights(model)
    model.learn(50)
    assert all(map(action_space.contains, env.actions))
    assert weights(model).isfinite().all()
    assert not th.equal(before, weights(model))


@pytest.mark.parametrize("algorithm", [R2PG, RiskPPO])
@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", spaces.Discrete(3)),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.MultiBinary([2, 2])),
        ("MlpPolicy", spaces.Box(0, 9, (2, 3), np.int64)),
        ("MlpPolicy", spaces.Box(0, 9, (), np.float64)),
        ("CnnPolicy", IMAGE),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, state=spaces.Discrete(2), vector=spaces.Box(0, 1, (2,)))),
    ],
)
@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(-1, 1, (1,))], ids=str)
def test_observation_spaces(algorithm, policy, space, action_space):
    model = small(algorithm, Scripted(noise=1, observation_space=space, action_space=action_space), policy)
    before = weights(model)
    assert action_space.contains(model.learn(30).predict(space.sample())[0])
    assert not th.equal(before, weights(model))


@every_algorithm
def test_the_same_seed_gives_the_same_weights(algorithm):
    first, again, other = (weights(small(algorithm, "Hedging-v0", seed=seed).learn(64)) for seed in (1, 1, 2))
    assert th.equal(first, again)
    assert not th.equal(first, other)


def test_neither_the_helper_thread_nor_a_callback_changes_the_result(monkeypatch):
    threads, fit = set(), Critic.fit
    monkeypatch.setattr(Critic, "fit", lambda *args: threads.add(threading.get_ident()) or fit(*args))
    settings = {"n_episodes": 128, "policy_kwargs": {}}
    alone = weights(small(RiskPPO, "Portfolio-v0", **settings).learn(15_000))
    th.set_num_threads(2)
    try:
        helped = small(RiskPPO, "Portfolio-v0", **settings).learn(15_000, Batches(), progress_bar=True)
        assert th.get_num_threads() == 2
    finally:
        th.set_num_threads(1)
    assert len(threads) == 2
    assert th.equal(alone, weights(helped))


@pytest.mark.parametrize(("n_cores", "width", "expected"), [(2, 1000, 1), (4, 1000, 3), (16, 1000, 4), (16, 10, 1)])
def test_torch_never_gets_every_core(n_cores, width, expected, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: n_cores)
    th.set_num_threads(4)
    try:
        with threads_for(th.nn.Linear(width, width)):
            assert th.get_num_threads() == expected
        assert th.get_num_threads() == 4
    finally:
        th.set_num_threads(1)


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        *((algorithm, {"risk_aversion": -1}, "risk_aversion") for algorithm in EPISODIC[2:-1]),
        (MVP, {"risk_aversion": 0}, "risk_aversion"),
        (MeanVarPG, {"n_episodes": 1}, "at least 2"),
        (GiniPG, {"n_episodes": 1}, "at least 2"),
        (R2PG, {"n_episodes": 1}, "at least 2"),
        (RiskPG, {"risk": CVaR(0.01), "n_episodes": 50}, "at least 100"),
        (RiskPPO, {"limits": [Limit(CVaR(0.01), at_least=0)]}, "at least 100"),
        (RiskPPO, {"risk": Std()}, "seek risk"),
        (RiskPPO, {"gamma": 2}, "gamma"),
        (RiskPPO, {"learning_rate": "1e-3"}, "learning_rate"),
        (RiskPPO, {"use_sde": True}, "use_sde"),
        (RiskPPO, {"policy": "MlpLstmPolicy"}, "Recurrent.*MlpLstmPolicy"),
        (TamarPG, {"sharpe": True, "variance_bound": 1}, "choose one"),
    ],
)
def test_bad_settings_are_refused_at_construction(algorithm, settings, cause):
    with pytest.raises(ValueError, match=cause):
        small(algorithm, Scripted(), **settings)


@every_algorithm
@pytest.mark.parametrize("reward", [math.nan, math.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_reward_leaves_the_weights_alone(algorithm, reward):
    model = small(algorithm, Scripted([1, reward, 1]))
    before = weights(model)
    with pytest.raises(ValueError, match="NaN or infinite reward"):
        model.learn(100)
    assert th.equal(before, weights(model))


def test_a_measure_that_breaks_leaves_the_weights_alone():
    class Broken(RiskMeasure):
        def evaluate(self, returns, weights):
            return weights @ (returns - 100).sqrt()

    model = small(RiskPPO, Scripted(noise=1), risk=Broken())
    before = weights(model)
    with pytest.raises(ValueError, match=r"Broken.*NaN"):
        model.learn(100)
    assert th.equal(before, weights(model))


def test_an_episode_that_never_ends():
    with pytest.raises(ValueError, match="not ended after 50 steps"):
        small(R2PG, Scripted([0] * 51), max_episode_steps=50).learn(1)
    assert small(R2PG, Scripted([0] * 50), max_episode_steps=50).learn(1).num_timesteps == 400


def test_gamma_discounts_the_return():
    batches = Batches()
    small(RiskPPO, Scripted(), gamma=0.5).learn(1, batches)
    np.testing.assert_array_equal(batches.returns[0], 1 + 1 + 0.75)


@pytest.mark.parametrize("risk", [MeanVariance(5), MeanGini(1), CVaR(0.4)], ids=str)
def test_risk_ppo_nears_the_exact_optimum(risk):
    exact = ExactOption(SHORT_OPTION)
    best = {MeanVariance: exact.best_mean_variance(5), MeanGini: exact.best_mean_gini(1), CVaR: exact.best_cvar(0.4)}
    model = RiskPPO("MlpPolicy", ArrayEnv(SHORT_OPTION), risk=risk, seed=0).learn(500_000)
    assert risk(*exact_distribution(model, SHORT_OPTION)) >= 0.97 * best[type(risk)]


@pytest.mark.parametrize("algorithm", EPISODIC[2:-1])
def test_the_papers_algorithms_beat_the_risk_neutral_policy(algorithm):
    aversion, exact = 1 if algorithm is GiniPG else 5, ExactOption(SHORT_OPTION)
    model = algorithm("MlpPolicy", ArrayEnv(SHORT_OPTION), risk_aversion=aversion, seed=0).learn(300_000)
    best = exact.best_mean_gini(1) if algorithm is GiniPG else exact.best_mean_variance(5)
    assert model.risk(*exact_distribution(model, SHORT_OPTION)) >= 0.9 * best


def test_risk_that_the_observation_does_not_show():
    model = RiskPPO("MlpPolicy", HiddenDebt(), risk=HiddenDebt.risk, seed=0).learn(20_000)
    assert HiddenDebt().exact_score(model) >= 0.97 * HiddenDebt().optimum()


def test_rare_losses_make_advantages_trust_the_critic_less(monkeypatch):
    used, generalized_advantages = [], EpisodeBuffer.generalized_advantages
    monkeypatch.setattr(
        EpisodeBuffer, "generalized_advantages", lambda *args: used.append(args[-1]) or generalized_advantages(*args)
    )
    batches = Batches()
    small(RiskPPO, Insurance(), risk=Insurance.risk, n_episodes=3000).learn(1, batches)
    assert used == [pytest.approx(1 - 25 / stats.kurtosis(batches.returns[0], fisher=False))]
    assert used[0] > 0.9
    small(RiskPPO, Scripted()).learn(1)
    assert used[1] == 0.5


def test_rewards_in_any_unit_learn_alike():
    def learn(unit):
        env = ObserveProgress(gym.wrappers.TransformReward(Markowitz(), lambda reward: unit * reward))
        return weights(RiskPPO("MlpPolicy", env, risk=MeanVariance(0.5 / unit), seed=0).learn(1000))

    th.testing.assert_close(learn(2.0**20), learn(2.0**-10), atol=1e-4, rtol=0)


def test_limits_are_met_and_an_impossible_one_is_reported():
    limits = [Limit(Std(), at_most=0.1), Limit(Mean(), at_least=0.1)]
    model = RiskPPO("MlpPolicy", ArrayEnv(SHORT_OPTION), limits=limits, seed=0).learn(600_000)
    distribution = exact_distribution(model, SHORT_OPTION)
    assert Std()(*distribution) <= 0.104
    assert Mean()(*distribution) >= 0.95 * ExactOption(SHORT_OPTION).best_mean_with_std(0.1)

    with pytest.warns(UserWarning, match=r"limit Mean\(\) >= 5 was not met"):
        model = small(RiskPPO, "AmericanOption-v0", limits=[Limit(Mean(), at_least=5)]).learn(100)
    assert model.unmet_limits == ["Mean() >= 5"]


@pytest.mark.parametrize("risk", [MeanVariance(1), CVaR(0.5)], ids=str)
def test_the_warm_up_never_ends_a_run_quietly(risk):
    model = small(RiskPPO, Scripted(noise=1), risk=risk)
    with pytest.warns(UserWarning, match="warm-up"):
        model.learn(10_000, lambda *_: model.num_timesteps < 100)

    model, progress = small(RiskPPO, Scripted(noise=1), risk=risk), []
    with warnings.catch_warnings(action="error"):
        assert model.learn(200).warmup_progress == 1
        for _ in range(3):
            model.learn(200, lambda *_: progress.append(model.warmup_progress) or True, reset_num_timesteps=False)
    assert set(progress) == {1}


def test_learning_in_a_loop_of_short_calls_is_risk_averse():
    model = RiskPPO("MlpPolicy", HiddenDebt(), risk=HiddenDebt.risk, seed=0)
    for _ in range(20):
        model.learn(1000, reset_num_timesteps=False)
    assert HiddenDebt().exact_score(model) >= 0.97 * HiddenDebt().optimum()


@pytest.mark.parametrize(
    "space", [spaces.Box(-1, 1, (2,)), spaces.Discrete(3), IMAGE, spaces.Dict(a=spaces.Discrete(2))]
)
def test_progress_wrappers(space):
    def progress(observation):
        return observation["progress"] if isinstance(observation, dict) else observation[..., -2:]

    env = ObserveProgress(Scripted(observation_space=space), gamma=0.5)
    seen = [env.reset()[0], env.step(0)[0], env.step(0)[0], env.reset()[0]]
    assert all(map(env.observation_space.contains, seen))
    np.testing.assert_array_equal(list(map(progress, seen)), [[0, 0], [1, 1], [2, 2], [0, 0]])

    vec_env = VecObserveProgress(PPO._wrap_env(Scripted(observation_space=space)))
    vec_env.reset()
    *_, second, last = (vec_env.step(np.zeros((1, 1))) for _ in range(3))
    seen = [progress(second[0])[0], progress(last[3][0]["terminal_observation"]), progress(last[0])[0]]
    np.testing.assert_array_equal(seen, [[2, 3], [3, 6], [0, 0]])


@every_algorithm
def test_a_small_network_stays_off_the_accelerator(algorithm, monkeypatch):
    # The meta device holds no data, so a model that used it could not train.
    monkeypatch.setattr("stable_baselines3.common.base_class.get_device", lambda _: th.device("meta"))
    assert small(algorithm, Scripted()).learn(40).policy.device.type == "cpu"


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
@every_algorithm
def test_cuda(algorithm, tmp_path):
    model = small(algorithm, make_batched_env("Hedging-v0", 8), device="cuda").learn(1000)
    model.save(tmp_path / "model")
    observation, on_cpu = model.env.reset(), algorithm.load(tmp_path / "model")
    assert (model.device.type, on_cpu.device.type) == ("cuda", "cpu")
    actions = [each.predict(observation, deterministic=True)[0] for each in (model, on_cpu)]
    np.testing.assert_allclose(*actions, atol=1e-4)


def test_a_large_offset_does_not_excuse_a_missed_limit():
    returns = np.random.default_rng(0).normal(985_000, 100, 1000)
    assert not Limit(CVaR(0.1), at_least=1e6).is_met(returns)
    assert Limit(Std(), at_most=0.99 * returns.std()).is_met(returns)


def test_action_noise_narrows_in_each_run_and_stays_narrow_after_an_early_stop():
    model, seen = small(RiskPPO, "Hedging-v0", risk=CVaR(0.5), learning_rate=0.0).learn(5000), []
    assert model.policy.log_std.item() == pytest.approx(-4)
    for each in (model, RiskPPO.from_model(model)):
        each.learn(5000, lambda *_, each=each: seen.append(each.policy.log_std.item()))
        assert each.policy.log_std.item() == pytest.approx(-4)
    assert seen == pytest.approx([-0.5, -0.5], abs=1e-5)
