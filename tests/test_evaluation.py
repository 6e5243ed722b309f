import random

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN, RecurrentPPO
from scipy import stats
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_risk import RiskPPO, RiskReport, compare, evaluate_risk
from tests.helpers import Crashes, Scripted, small


def test_returns_are_free_of_length_bias():
    report = evaluate_risk(lambda observation: 0, make_vec_env(Crashes, 256), 300, seed=0)
    assert len(report.returns) == 300
    assert np.mean(report.returns < 0) == pytest.approx(0.2, abs=0.07)


@pytest.mark.parametrize("algorithm", [PPO, SAC, QRDQN, RecurrentPPO])
def test_any_model_is_sampled_unless_told_otherwise(algorithm):
    env = Scripted(
        observation_space=spaces.Discrete(1), action_space=spaces.Discrete(2) if algorithm is QRDQN else None
    )
    extra = {"buffer_size": 10} if algorithm in (SAC, QRDQN) else {}
    model = algorithm("MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy", env, **extra)
    if algorithm is QRDQN:
        model.exploration_rate = 0.5
    for deterministic, word in [(False, "sampled"), (True, "deterministic")]:
        env.actions.clear()
        report = evaluate_risk(model, env, 30, deterministic=deterministic, seed=0)
        assert word in report.summary()
        assert (len(np.unique(env.actions[::3])) == 1) == deterministic
        np.testing.assert_array_equal(report.returns, 6)


@pytest.mark.parametrize("make_env", [lambda: Scripted(noise=1), lambda: gym.make("Portfolio-v0")])
def test_the_training_runs_random_streams_are_left_alone(make_env):
    results = []
    for evaluate in (False, True):
        env = make_env()
        model = small(RiskPPO, env).learn(50)
        if evaluate:
            evaluate_risk(model, env, 10)
        results.append((random.random(), np.random.random(), th.rand(1), model.learn(50).rollout_buffer.rewards.sum()))
    assert results[0] == results[1]


def test_vec_normalize_is_frozen_and_followed():
    env = VecNormalize(make_vec_env("Portfolio-v0"))
    model = small(RiskPPO, env).learn(1)
    count = env.obs_rms.count
    assert evaluate_risk(model, env, 20, seed=0).returns.mean() > 5
    assert (env.obs_rms.count, env.training) == (count, True)
    model.policy.action_net.weight.data *= 1000
    plain = make_vec_env("Portfolio-v0")
    np.testing.assert_array_equal(*(evaluate_risk(model, each, 3, seed=0).returns for each in (env, plain)))


@pytest.mark.parametrize("algorithm", [QRDQN, PPO])
def test_exploration_noise_does_not_tie_episodes_together(algorithm):
    if algorithm is PPO:
        env_id, model = "Hedging-v0", PPO("MlpPolicy", "Hedging-v0", use_sde=True, seed=0)
    else:
        env_id, model = "Portfolio-v0", QRDQN("MlpPolicy", "Portfolio-v0", buffer_size=10, seed=0)
        model.exploration_rate = 0.2
    reports = [evaluate_risk(model, env_id, 400, seed=seed) for seed in range(4)]
    assert stats.f_oneway(*(report.returns for report in reports)).pvalue > 0.001


def test_a_function_sees_the_envs_own_observations():
    seen = []
    image = spaces.Box(0, 255, (8, 10, 3), np.uint8)
    evaluate_risk(lambda observation: seen.append(observation) or [0], Scripted(observation_space=image), 1)
    assert image.contains(seen[0])
    assert (
        evaluate_risk(lambda hand: int(hand[0] + 0 * hand[2] < 17), "Blackjack-v1", 400, seed=0).returns.mean() > -0.25
    )


def test_a_discount_is_stated_and_never_mixed():
    discounted = evaluate_risk(small(RiskPPO, Scripted(), gamma=0.5), Scripted(), 2)
    assert "gamma=0.5" in discounted.summary()
    with pytest.raises(ValueError, match="different discounts"):
        compare([discounted, RiskReport([1.0])])


def test_normalised_rewards_are_refused():
    with pytest.raises(ValueError, match="NormalizeReward"):
        evaluate_risk(lambda _: 0, gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 2)))
