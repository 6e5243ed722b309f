"""The fast paths against torch's and SB3's own."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from torch import nn

from sb3_risk import RiskPPO
from sb3_risk.actor import Actor, make_actor
from sb3_risk.perceptron import numpy_perceptron, perceptron
from sb3_risk.policies import Standardize
from tests.helpers import Crashes, Scripted, small


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.ELU])
@pytest.mark.parametrize("n_rows", [3, 512])
def test_perceptron_matches_autograd(activation, n_rows):
    th.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 2))
    inputs = th.randn(n_rows, 5, requires_grad=True)
    results = []
    for function in (network, perceptron(list(network))):
        outputs = function(inputs)
        results.append([outputs, *th.autograd.grad(outputs.square().sum(), [inputs, *network.parameters()])])
    th.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    if on_arrays := numpy_perceptron(list(network)):
        np.testing.assert_allclose(on_arrays(inputs.detach().numpy()), outputs.detach(), atol=1e-5)


@pytest.mark.parametrize("action_space", [spaces.Discrete(4), spaces.Box(np.float32([0, -5]), np.float32([10, 1]))])
@pytest.mark.parametrize("observation_space", [spaces.Discrete(3), spaces.Box(-1e4, 1e4, (2, 2))])
@pytest.mark.parametrize("n_envs", [1, 64])
def test_fast_actor_matches_sb3s_distribution(action_space, observation_space, n_envs):
    model = small(RiskPPO, Scripted(noise=1, action_space=action_space, observation_space=observation_space)).learn(50)
    model.policy.action_net.weight.data.normal_()
    fast, plain, batch = make_actor(model.policy), Actor(model.policy), model.rollout_buffer.batch(slice(None))
    assert type(fast) is not Actor
    th.testing.assert_close(fast.score(batch), plain.score(batch), atol=1e-3, rtol=1e-4)

    observations, rng = batch.observations[:1].numpy().repeat(n_envs, 0), np.random.default_rng(0)
    choices = [fast.sample(observations, rng) for _ in range(2048 // n_envs)]
    actions, log_probs = (np.concatenate([choice[column] for choice in choices]) for column in (0, 1))
    distribution = model.policy.get_distribution(batch.observations[:1])
    np.testing.assert_allclose(log_probs, distribution.log_prob(th.tensor(actions)).detach(), atol=1e-3)
    if isinstance(action_space, spaces.Discrete):
        expected = distribution.distribution.probs.detach()[0]
        np.testing.assert_allclose(np.bincount(actions, minlength=4) / 2048, expected, atol=0.04)
    else:
        assert (
            stats.kstest(distribution.distribution.cdf(th.tensor(actions)).detach().ravel(), "uniform").pvalue > 0.001
        )


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_standardize_ignores_units(unit):
    data, layer = unit * (5 + th.randn(300, 2, generator=th.Generator().manual_seed(0))), Standardize(2)
    for part in data.split([20, 280]):
        layer.update(part)
    np.testing.assert_allclose(layer(data), stats.zscore(data.double().numpy()), atol=1e-4)


@pytest.mark.parametrize("gae_lambda", [0, 0.9, 1])
def test_advantages_match_the_recursion(gae_lambda):
    buffer, rng = small(RiskPPO, Crashes(), n_episodes=30).learn(1).rollout_buffer, np.random.default_rng(0)
    utilities, values, expected = rng.normal(size=30), rng.normal(size=buffer.pos), np.zeros(buffer.pos)
    for utility, first, last in zip(utilities, buffer.first_steps, buffer.last_steps, strict=True):
        following, advantage = utility, 0
        for step in range(last, first - 1, -1):
            advantage = expected[step] = following - values[step] + gae_lambda * advantage
            following = values[step]
    np.testing.assert_allclose(buffer.generalized_advantages(utilities, values, gae_lambda), expected, atol=1e-9)


def test_twins_share_their_luck_and_cancel_it():
    model = small(RiskPPO, "Hedging-v0", n_episodes=256, policy_kwargs={"log_std_init": -5}, risk_warmup=0).learn(1)
    buffer = model.rollout_buffer
    prices, actions, rewards = (
        rows.reshape(2, -1) for rows in (buffer.observations[:, 0], buffer.actions, buffer.rewards)
    )
    np.testing.assert_array_equal(*prices)
    assert np.mean(actions[0] == actions[1]) < 0.01
    assert buffer.less_shared_luck(rewards.ravel()).std() < 0.05 * rewards.std()
