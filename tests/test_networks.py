"""The fast paths against torch's and SB3's own."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from sb3_risk import RiskPPO, optimizers
from sb3_risk.actor import Actor, make_actor
from sb3_risk.passes import Passes
from sb3_risk.perceptron import Layers, Perceptron, make_layers
from sb3_risk.policies import Standardize
from sb3_risk.products import fast_products
from tests.helpers import Batches, Crashes, Scripted, small, weights


def network_of(activation, width=5):
    th.manual_seed(0)
    return nn.Sequential(nn.Linear(width, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 2))


def taken_gradients(tensors):
    gradients = []
    for tensor in tensors:
        gradients.append(tensor.grad)
        tensor.grad = None
    return gradients


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.ELU])
@pytest.mark.parametrize("shape", [(3, 5), (512, 5), (512, 40)])
def test_layers_match_autograd(activation, shape):
    network = network_of(activation, shape[1])
    network[2].bias.requires_grad_(False)
    inputs, layers = th.randn(shape, requires_grad=True), make_layers(list(network))
    assert type(layers) is (Layers if activation is nn.ELU else Perceptron)
    expected = network(inputs)
    expected.square().sum().backward()
    gradients = taken_gradients([inputs, *network.parameters()])
    # Twice, as gradients must add up.
    for _ in range(2):
        outputs, backward = layers.forward(inputs)
        backward(outputs)
    th.testing.assert_close(taken_gradients([inputs, *network.parameters()]), gradients, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(outputs, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(layers.predict(inputs.detach().numpy()), outputs, atol=1e-5)


@pytest.mark.parametrize("shape", [(512, 40), (4, 128, 40)])
def test_fast_products_match_torchs_and_leave_the_layers_as_they_were(shape):
    network, inputs = network_of(nn.ReLU, 40), th.randn(shape, requires_grad=True)
    network[0].bias = None
    network[2].weight.requires_grad_(False)

    def outputs_and_gradients():
        outputs = network(inputs)
        outputs.square().sum().backward()
        return [outputs, *taken_gradients([inputs, *network.parameters()])]

    expected = outputs_and_gradients()
    with fast_products(network, 512):
        th.testing.assert_close(outputs_and_gradients(), expected, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(layer) for layer in network)


@pytest.mark.parametrize("steps", [slice(100, 900), np.arange(0, 3000, 7), np.arange(5)])
def test_repeated_rows_pass_once_and_change_nothing(steps):
    network = network_of(nn.Tanh)
    # Rows that differ only in order, or in the last bit of one number, are still distinct.
    inputs = th.randint(2, (3000, 5)).float()
    inputs[0, 0] = 1 + 2**-23
    extractor = FlattenExtractor(spaces.Box(0, 2, (5,)))
    passes = Passes(make_layers(list(network)), extractor, inputs.__getitem__, len(inputs))
    assert passes.n_rows(3000) == 2**5 + 1
    expected = network(inputs[steps])
    by_output = th.randn_like(expected)
    expected.backward(by_output)
    gradients = taken_gradients(network.parameters())
    outputs, backward = passes.forward(steps)
    backward(by_output.numpy())
    np.testing.assert_allclose(outputs, expected.detach(), atol=1e-5)
    th.testing.assert_close(taken_gradients(network.parameters()), gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"fused": True}, {"fused": True, "amsgrad": True}, {"weight_decay": 0.1}])
def test_lean_steps_match_torchs(settings):
    networks = [network := network_of(nn.ReLU), copy.deepcopy(network)]
    ours, torchs = (th.optim.Adam(each.parameters(), 0.01, (0.8, 0.9), 1e-5, **settings) for each in networks)
    for inputs in th.randn(4, 10, 5):
        optimizers.zero_grad(ours)
        torchs.zero_grad()
        for each in networks:
            each(inputs).square().sum().backward()
        optimizers.step(ours)
        torchs.step()
    th.testing.assert_close(*(each.state_dict() for each in networks), atol=0, rtol=0)
    th.testing.assert_close(ours.state_dict()["state"], torchs.state_dict()["state"], atol=0, rtol=0)


def test_a_weights_hook_changes_its_gradient():
    model = small(RiskPPO, Scripted(noise=1))
    before, log_std = model.policy.action_net.weight.clone(), model.policy.log_std.clone()
    model.policy.action_net.weight.register_hook(lambda gradient: 0 * gradient)
    model.learn(100)
    assert th.equal(model.policy.action_net.weight, before)
    assert not th.equal(model.policy.log_std, log_std)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ELU])
def test_a_frozen_network_stays_as_it_is(activation):
    model = small(RiskPPO, Scripted(noise=1), vf_coef=np.float64(0.5), policy_kwargs={"activation_fn": activation})
    model.policy.requires_grad_(False).log_std.requires_grad_()
    before = weights(model)
    assert (weights(model.learn(100)) != before).sum() == 1


def test_a_callback_may_replace_the_weights_storage():
    class Replace(Batches):
        def _on_rollout_end(self):
            self.model.policy.load_from_vector(self.model.policy.parameters_to_vector())

    assert th.equal(*(weights(small(RiskPPO, Scripted(noise=1)).learn(100, each)) for each in (Batches(), Replace())))


def test_an_optimizers_hooks_hear_of_every_step():
    model, steps = small(RiskPPO, Scripted(), n_epochs=3, target_kl=1e9), []
    model.policy.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    model.learn(1)
    assert len(steps) == 3


@pytest.mark.parametrize("action_space", [spaces.Discrete(4), spaces.Box(np.float32([0, -5]), np.float32([10, 1]))])
@pytest.mark.parametrize("observation_space", [spaces.Discrete(3), spaces.Box(-1e4, 1e4, (2, 2))])
@pytest.mark.parametrize("n_envs", [1, 64])
def test_fast_actor_matches_sb3s_distribution(action_space, observation_space, n_envs):
    model = small(RiskPPO, Scripted(noise=1, action_space=action_space, observation_space=observation_space)).learn(50)
    model.policy.action_net.weight.data.normal_()
    fast, plain, buffer = make_actor(model.policy), Actor(model.policy), model.rollout_buffer
    assert type(fast) is not Actor
    rng, results = np.random.default_rng(0), []
    factors = rng.standard_normal(buffer.pos, np.float32)
    for actor in (fast, plain):
        model.policy.zero_grad()
        actor.take_batch(buffer)
        scores = actor.score(slice(None))
        scores.backward(factors, 0.7, 0.2)
        results.append([scores.log_probs, scores.entropy, *taken_gradients(model.policy.parameters())])
    th.testing.assert_close(*results, atol=1e-3, rtol=1e-3)

    observations = buffer.observations[:1].repeat(n_envs, 0)
    choices = [fast.sample(observations, rng) for _ in range(2048 // n_envs)]
    actions, log_probs = (np.concatenate([choice[column] for choice in choices]) for column in (0, 1))
    distribution = model.policy.get_distribution(th.tensor(observations[:1]))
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
