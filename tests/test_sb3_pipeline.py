"""SB3's habits that would silently change a risk objective, and the tools that must keep working."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import (
    CheckpointCallback,
    EvalCallback,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_risk import R2PG, SCPG, RiskPPO, make_batched_env
from tests.helpers import Batches, Crashes, Scripted, every_algorithm, every_episodic, small, weights


@every_episodic
@pytest.mark.parametrize("batch", [{"n_episodes": 64}, {"n_episodes": None, "n_steps": 10}])
def test_short_episodes_are_not_favoured(algorithm, batch):
    batches = Batches()
    small(algorithm, make_vec_env(Crashes, 64), **batch).learn(10_000, batches)
    assert np.mean(np.concatenate(batches.returns) < 0) == pytest.approx(0.2, abs=0.06)
    assert set(np.concatenate(batches.lengths)) == {1, 20}


def test_finished_lanes_rest_and_short_episodes_are_still_not_favoured():
    env = make_vec_env(Crashes, 8)
    model = small(RiskPPO, env).learn(10_000)
    lengths = np.concatenate(env.env_method("get_episode_lengths"))
    assert lengths.sum() == sum(env.env_method("get_total_steps"))
    assert model.num_timesteps == 8 * np.ceil(lengths.sum() / 8)
    assert len(lengths) == model._episode_num
    assert np.mean(lengths == 1) == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize(("wrap", "callback"), [(VecNormalize, None), (lambda env: env, lambda *_: True)])
def test_wrappers_and_users_callbacks_get_a_real_step_from_every_lane(wrap, callback):
    env = make_vec_env(Crashes, 8)
    model = small(RiskPPO, wrap(env)).learn(1000, callback)
    assert env.env_method("get_total_steps") == [model.num_timesteps / 8] * 8


@pytest.mark.parametrize("env", [lambda: make_vec_env(Crashes, 4), lambda: make_batched_env("AmericanOption-v0", 4)])
def test_n_steps_is_a_floor(env):
    batches = Batches()
    small(RiskPPO, env(), n_episodes=None, n_steps=100).learn(3000, batches)
    assert min(map(sum, batches.lengths)) >= 400


@every_episodic
def test_returns_are_the_real_rewards_in_float64(algorithm):
    rewards = [1e6, *[0.1] * 20, -1000, 1e-7]
    env = VecMonitor(
        VecFrameStack(VecNormalize(make_vec_env(lambda: Scripted(rewards, truncate=True), 2).unwrapped), 2)
    )
    batches = Batches()
    small(algorithm, env).learn(400, batches)
    np.testing.assert_allclose(np.concatenate(batches.returns), np.sum(rewards), rtol=1e-15)


@every_episodic
def test_vec_normalize_does_not_change_what_is_learned(algorithm):
    plain = small(algorithm, make_vec_env(lambda: Scripted(noise=100), 2)).learn(100)
    wrapped = small(algorithm, VecNormalize(make_vec_env(lambda: Scripted(noise=100), 2), norm_obs=False)).learn(100)
    assert th.equal(weights(plain), weights(wrapped))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasium_vector_envs(mode):
    batches = Batches()
    small(R2PG, SyncVectorEnv([Crashes] * 3, autoreset_mode=mode)).learn(1000, batches)
    assert set(np.concatenate(batches.lengths)) == {1, 20}
    np.testing.assert_allclose(np.abs(np.concatenate(batches.returns)), 1, rtol=1e-6)


@every_algorithm
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (Scripted(action_space=spaces.Discrete(2, start=1)), "start=0|only supports"),
        (Scripted(observation_space=spaces.Discrete(2, start=1)), "start=0"),
        (Scripted(action_space=spaces.Box(-2, 2, (1,), np.int64)), "integer Box"),
        (gym.wrappers.NormalizeReward(Scripted()), "NormalizeReward"),
    ],
)
def test_envs_that_would_give_wrong_numbers_are_refused(algorithm, env, cause):
    with pytest.raises((ValueError, AssertionError), match=cause):
        small(algorithm, env)


@every_algorithm
def test_evaluating_on_the_training_env_is_refused(algorithm):
    env = Scripted()
    with pytest.raises(ValueError, match="given the training env"):
        small(algorithm, env).learn(100, [EvalCallback(env)])


@every_algorithm
def test_a_schedule_never_sees_negative_progress(algorithm):
    seen = []
    small(algorithm, Scripted(), learning_rate=lambda left: seen.append(left) or 1e-3 * left).learn(50)
    assert min(seen) == 0


def test_the_schedule_leaves_the_fast_timescale_alone():
    model = small(SCPG, Scripted(), learning_rate=0.0, estimate_rate=0.25)
    model.estimates = {"y0": 2.0}
    assert model.learn(1).estimates["y0"] == 3


def test_the_unclipped_action_is_stored_and_the_clipped_one_sent():
    env = Scripted()
    stored = small(RiskPPO, env, policy_kwargs={"log_std_init": 2}).learn(1).rollout_buffer.actions
    assert np.abs(stored).max() > 1
    np.testing.assert_array_equal(env.actions, stored.clip(-1, 1))


def test_neighbouring_seeds_share_no_env_stream():
    returns = []
    for seed in (0, 1):
        small(RiskPPO, make_vec_env(lambda: Scripted(noise=1), 8), seed=seed).learn(1, batches := Batches())
        returns.append(set(batches.returns[0]))
    assert not returns[0] & returns[1]


@every_episodic
@pytest.mark.filterwarnings("error")
def test_given_an_id_callbacks_count_timesteps_as_under_ppo(algorithm, tmp_path):
    evaluation = EvalCallback(Monitor(gym.make("Portfolio-v0")), eval_freq=1500, n_eval_episodes=1, log_path=tmp_path)
    model = small(algorithm, "Portfolio-v0", n_episodes=64)
    model.learn(3000, [CheckpointCallback(1000, tmp_path), evaluation])
    assert sorted(path.name for path in tmp_path.glob("*.zip")) == [f"rl_model_{n}000_steps.zip" for n in (1, 2, 3)]
    assert evaluation.evaluations_timesteps == [1500, 3000]
    model.set_env(Monitor(gym.make("Portfolio-v0", horizon=2)))
    assert model.learn(1).num_timesteps == 128


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = th.nn.Linear(space.shape[0], 4)

    def forward(self, observations):
        return self.layer(observations)


@pytest.fixture(scope="module")
def subprocess_env():
    env = make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 5}, vec_env_cls=SubprocVecEnv)
    yield VecFrameStack(env, 2)
    env.close()


@every_algorithm
def test_subprocesses_frame_stacks_extractors_and_tensorboard(algorithm, subprocess_env, tmp_path):
    model = small(
        algorithm, subprocess_env, policy_kwargs={"features_extractor_class": Extractor}, tensorboard_log=tmp_path
    )
    layer = next(module for module in model.policy.modules() if isinstance(module, Extractor)).layer
    before = layer.weight.clone()
    model.learn(200)
    assert not th.equal(before, layer.weight)
    tags = EventAccumulator(str(tmp_path / f"{algorithm.__name__}_1")).Reload().Tags()["scalars"]
    assert {"risk/objective", "rollout/ep_rew_mean"} <= set(tags)


@pytest.mark.parametrize("source_class", [PPO, A2C, RiskPPO])
@pytest.mark.parametrize("env_id", ["Portfolio-v0", "Hedging-v0"])
def test_warm_start(source_class, env_id):
    source = source_class("MlpPolicy", env_id, n_steps=64, seed=0).learn(64)
    before, model = weights(source), R2PG.from_model(source, risk_aversion=2, n_episodes=4)
    observations = th.randn(20, *source.observation_space.shape)
    actions = source.policy.get_distribution(observations).sample()
    log_probs = [each.policy.get_distribution(observations).log_prob(actions) for each in (source, model)]
    assert th.equal(*log_probs)
    assert not th.equal(weights(model.learn(1)), before)
    assert th.equal(weights(source), before)


@every_algorithm
@pytest.mark.filterwarnings("ignore:Training stopped")
def test_ctrl_c_leaves_a_model_that_saves_and_resumes(algorithm, tmp_path):
    def interrupt(*_):
        if model.num_timesteps == 70:
            raise KeyboardInterrupt
        return True

    model = small(algorithm, Scripted(noise=1))
    with pytest.raises(KeyboardInterrupt):
        model.learn(1000, interrupt)
    model.save(tmp_path / "model")
    resumed = algorithm.load(tmp_path / "model", Scripted(noise=1)).learn(64, reset_num_timesteps=False)
    assert resumed.num_timesteps >= 134
    assert not th.equal(weights(model), weights(resumed))
