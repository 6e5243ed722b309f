import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_risk import MVPI, MVPITD3, TRVO, evaluate_risk
from tests.helpers import PER_STEP, Scripted, small, weights

REWARDS = np.array([1.0, 2.0, 3.0, -50.0])
TRANSFORMED = REWARDS - 0.5 * (REWARDS - REWARDS.mean()) ** 2


@pytest.mark.parametrize("algorithm", [MVPI, TRVO])
def test_on_policy_learners_get_the_transformed_reward(algorithm):
    model = small(algorithm, Scripted(REWARDS), risk_aversion=0.5, gamma=1, gae_lambda=1).learn(1)
    np.testing.assert_allclose(model.rollout_buffer.returns.ravel()[:4], TRANSFORMED[::-1].cumsum()[::-1], rtol=1e-5)


def test_vec_normalize_scales_but_never_clips():
    env = VecNormalize(make_vec_env(lambda: Scripted(REWARDS)), clip_reward=0.01)
    rewards = small(MVPI, env, risk_aversion=0.5).learn(1).rollout_buffer.rewards.ravel()[:4]
    np.testing.assert_allclose(rewards, TRANSFORMED / np.sqrt(env.ret_rms.var), rtol=1e-5)


def test_no_aversion_is_ppo_even_at_a_time_limit():
    ours = small(MVPI, Scripted(truncate=True), risk_aversion=0).learn(64)
    settings = {"n_steps": 32, "batch_size": 32, "seed": 0, "policy_kwargs": {"net_arch": [8]}}
    np.testing.assert_allclose(
        weights(ours), weights(PPO("MlpPolicy", Scripted(truncate=True), **settings).learn(64)), atol=1e-6
    )


def test_td3_stores_real_rewards_and_samples_transformed_ones():
    model, sampled = small(MVPITD3, Scripted(REWARDS), risk_aversion=0.5), []
    sample = model.replay_buffer.sample
    model.replay_buffer.sample = lambda *args, **kwargs: sampled.append(sample(*args, **kwargs)) or sampled[-1]
    model.learn(80)
    assert set(model.replay_buffer.rewards[:80].ravel()) == set(REWARDS)
    assert set(np.concatenate([batch.rewards.numpy().ravel() for batch in sampled])) == set(TRANSFORMED)


@pytest.mark.parametrize("algorithm", PER_STEP)
def test_real_rewards_are_reported(algorithm):
    model = small(algorithm, Scripted(REWARDS)).learn(64)
    assert {episode["r"] for episode in model.ep_info_buffer} == {REWARDS.sum()}
    assert model.mean_reward == REWARDS.mean()
    with pytest.raises(ValueError, match="risk_aversion"):
        small(algorithm, Scripted(), risk_aversion=-1)


def test_a_gymnasium_vector_env_is_refused():
    with pytest.raises(ValueError, match="reset steps"):
        MVPI("MlpPolicy", gym.make_vec("CartPole-v1", 2))


class StopOrPay(gym.Env):
    """Each step costs 2, and stopping costs 1.9."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, -1.9 if action else -2.0, bool(action), False, {}


@pytest.mark.parametrize("algorithm", [MVPI, TRVO])
def test_staying_alive_is_not_paid_for(algorithm):
    env = gym.wrappers.TimeLimit(StopOrPay(), 50)
    model = small(algorithm, env, n_steps=128, learning_rate=0.01).learn(1500)
    assert evaluate_risk(model, env, 3, deterministic=True).returns.tolist() == [-1.9] * 3


@pytest.mark.parametrize("algorithm", PER_STEP)
def test_the_logged_objective_is_of_a_whole_episode(algorithm):
    model = small(algorithm, Scripted(REWARDS), risk_aversion=0.5)
    model.dump_logs = lambda *_: None
    logged = model.learn(64).logger.name_to_value["risk/objective"]
    assert logged == pytest.approx(TRANSFORMED.sum())


def test_td3_never_turns_risk_neutral_in_silence():
    class Bypasses(ReplayBuffer):
        def sample(self, batch_size, env=None):
            hook = vars(self).pop("_normalize_reward")
            samples, self._normalize_reward = super().sample(batch_size, env), hook
            return samples

    with pytest.raises(RuntimeError, match="bypassed the risk-averse reward"):
        small(MVPITD3, Scripted(), replay_buffer_class=Bypasses).learn(40)


def test_set_env_refuses_normalised_rewards():
    with pytest.raises(ValueError, match="NormalizeReward"):
        small(MVPI, Scripted()).set_env(gym.wrappers.NormalizeReward(Scripted()))
