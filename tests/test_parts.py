"""Each part of the trainer on its own, with no algorithm around it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

import sb3_risk
from sb3_risk import Limit, make_batched_env
from sb3_risk.learning import passes
from sb3_risk.learning.advantages import AdvantageEstimator, _state_features, less_shared_luck
from sb3_risk.learning.credit import generalized_advantages
from sb3_risk.learning.critic import Critic
from sb3_risk.learning.earnings import earned_so_far
from sb3_risk.learning.exploration import ActionNoise, Temperature
from sb3_risk.learning.scorer import Scorer
from sb3_risk.learning.settings import Arguments, Settings
from sb3_risk.learning.state import Averages
from sb3_risk.learning.trust import Trust
from sb3_risk.learning.warm_up import WarmUp
from sb3_risk.measures import CVaR, Mean, MeanVariance, RiskMeasure, Spectral, Std
from sb3_risk.objective import Objective
from sb3_risk.rollouts.adapters import Choice, adapt
from sb3_risk.rollouts.buffer import EpisodeBuffer
from sb3_risk.rollouts.collector import BatchSize, Collector
from sb3_risk.rollouts.sampler import Sampler
from tests.helpers import Crashes, Scripted


def collect(env, size, act=None, budget=10**6, gamma=1.0, twins=False):
    def first_action(view):
        return Choice(np.zeros((len(view.elapsed), *env.action_space.shape), env.action_space.dtype))

    env.seed(0)
    buffer = EpisodeBuffer(0, env.observation_space, env.action_space, "cpu")
    collector = Collector(adapt(env, gamma), buffer, size, np.random.default_rng(0), twins)
    assert sum(step.n_taken for step in collector.collect(act or first_action, budget)) == collector.n_steps
    return buffer


def policy_for(env):
    th.manual_seed(0)
    return ActorCriticPolicy(env.observation_space, env.action_space, lambda _: 0.1, net_arch=[16])


def test_the_collector_gives_whole_episodes_in_order():
    buffer = collect(make_vec_env(Scripted, 2), BatchSize(3, lanes=2), gamma=0.5)
    assert buffer.episode_returns.tolist() == [1 + 1 + 0.75] * 4
    assert buffer.rewards.tolist() == [1, 2, 3] * 4
    assert buffer.return_so_far.tolist() == [0, 1, 2] * 4
    assert (buffer.first_steps.tolist(), buffer.last_steps.tolist()) == ([0, 3, 6, 9], [2, 5, 8, 11])


def test_large_observations_stay_with_their_steps():
    class Stamped(Scripted):
        def step(self, action):
            _, reward, *rest = super().step(action)
            return np.full(100_000, reward, np.float32), reward, *rest

    env = make_vec_env(lambda: Stamped(noise=1, observation_space=spaces.Box(-9, 9, (100_000,))), 4)
    buffer = collect(env, BatchSize(20))
    later = buffer.elapsed > 0
    assert (buffer.observations[later] == np.float32(buffer.rewards[np.roll(later, -1)])[:, None]).all()


def test_a_default_batch_stops_at_the_budget_and_a_users_does_not():
    env = make_batched_env("Portfolio-v0", 1)
    assert collect(env, BatchSize(8, 4000, 2000, fixed=False), budget=120).pos == 150
    assert collect(env, BatchSize(8, 4000, 2000, fixed=False), budget=5000).pos == 5000
    assert collect(env, BatchSize(8), budget=120).pos == 400


def test_twins_share_their_luck_and_cancel_it():
    rng = np.random.default_rng(0)

    def act(view):
        return Choice(rng.normal(0.5, 0.003, (len(view.elapsed), 1)))

    buffer = collect(make_batched_env("Hedging-v0", 1), BatchSize(256), act, twins=True)
    prices, actions = buffer.observations[:, 0].reshape(2, -1), buffer.actions.reshape(2, -1)
    np.testing.assert_array_equal(*prices)
    assert np.mean(actions[0] == actions[1]) < 0.01
    assert less_shared_luck(buffer, buffer.rewards).std() < 0.05 * buffer.rewards.std()


@pytest.mark.parametrize("gae_lambda", [0, 0.9, 1])
def test_advantages_match_the_recursion(gae_lambda):
    buffer, rng = collect(make_vec_env(Crashes), BatchSize(30)), np.random.default_rng(0)
    utilities, values, expected = rng.normal(size=30), rng.normal(size=buffer.pos), np.zeros(buffer.pos)
    for utility, first, last in zip(utilities, buffer.first_steps, buffer.last_steps, strict=True):
        following, advantage = utility, 0
        for step in range(last, first - 1, -1):
            advantage = expected[step] = following - values[step] + gae_lambda * advantage
            following = values[step]
    np.testing.assert_allclose(generalized_advantages(buffer, utilities, values, gae_lambda), expected, atol=1e-9)


def test_the_critic_takes_over_what_the_return_so_far_decides():
    env = make_vec_env(Crashes)
    buffer, estimator = collect(env, BatchSize(40)), AdvantageEstimator(Critic(policy_for(env)), normalize=False)
    settings = Settings(Arguments(gae_lambda=1), env, 1000).for_update(buffer, 0, 1)
    sizes = [
        estimator.estimate(buffer, buffer.episode_returns, settings, [np.arange(buffer.pos)] * 50)[buffer.elapsed > 0]
        .abs()
        .mean()
        for _ in range(8)
    ]
    assert sizes[-1] < 0.3 * sizes[0]


@pytest.mark.parametrize("policy", ["MlpPolicy", ActorCriticPolicy])
def test_lasting_noise_moves_the_actions_together_but_gives_the_critics_test_independent_draws(policy):
    model = sb3_risk.RiskPPO(policy, Scripted([0] * 500), seed=0)
    buffer = collect(model.env, BatchSize(4), Sampler(model.policy, np.random.default_rng(0), persistence=0.9))
    actions, deviations = (np.corrcoef(each[1:, 0], each[:-1, 0])[0, 1] for each in (buffer.actions, buffer.deviations))
    assert (actions, deviations) == pytest.approx((0.9, 0), abs=0.07)


def test_a_lead_that_lasts_counts_at_the_utilitys_slope():
    buffer = collect(make_vec_env(lambda: Scripted([1000, 0, 0, 5, -300], noise=1)), BatchSize(2000))
    earned = earned_so_far(buffer, 3 * buffer.episode_returns, Averages()).reshape(-1, 5)
    so_far = buffer.return_so_far.reshape(-1, 5)
    np.testing.assert_allclose(earned, 3 * (so_far - so_far.mean(0)), rtol=0.05, atol=1e-3)


def test_a_rare_loss_does_not_set_the_slope_of_every_lead():
    buffer = collect(make_vec_env(lambda: Scripted([0, 0], noise=1)), BatchSize(2000))
    returns = buffer.episode_returns
    returns[7] = -1000
    earned = earned_so_far(buffer, returns + 50 * (returns + 10).clip(max=0), Averages())
    assert np.abs(earned).max() <= 1.1 * np.abs(buffer.return_so_far).max()


def test_a_lead_that_is_paid_back_counts_for_nothing():
    buffer = collect(make_vec_env(lambda: Scripted([0, 0], noise=1)), BatchSize(2000))
    buffer.episode_outcomes[None] = returns = buffer.rewards[1::2]
    assert np.abs(earned_so_far(buffer, returns, Averages())).mean() < 0.05


def test_without_a_critic_each_step_has_its_episodes_utility():
    buffer = collect(make_vec_env(Scripted), BatchSize(2))
    assert AdvantageEstimator(None, False).estimate(buffer, np.array([4, 7]), None, []).tolist() == [4] * 3 + [7] * 3


def test_the_scorer_agrees_with_the_sampler_and_its_ratios_with_a_product():
    env = make_vec_env(lambda: Scripted(action_space=spaces.Discrete(3)))
    policy = policy_for(env)
    buffer = collect(env, BatchSize(5), Sampler(policy, np.random.default_rng(0)))
    scorer = Scorer(policy, buffer)
    np.testing.assert_allclose(scorer(scorer.take()).log_probs.detach(), buffer.log_probs, atol=1e-6)
    policy.action_net.weight.data.normal_()
    now = policy.get_distribution(th.tensor(buffer.observations)).log_prob(th.tensor(buffer.actions)).detach().numpy()
    expected = np.exp(now - buffer.log_probs).reshape(5, 3).prod(1)
    np.testing.assert_allclose(scorer.episode_ratios(np.array([4, 0, 4])), expected[[4, 0, 4]], rtol=1e-4)


@pytest.mark.parametrize("steps", [slice(100, 900), np.arange(0, 3000, 7), np.arange(5)])
@pytest.mark.parametrize("most_rows", [10, 10_000])
def test_shared_rows_and_chunks_change_no_output_and_no_gradient(steps, most_rows, monkeypatch):
    monkeypatch.setattr("sb3_risk.rollouts.rows.MOST_ROWS", most_rows)
    # Rows that differ only in order, or in the last bit of one number, are still distinct.
    rows = np.random.default_rng(0).integers(2, size=(3000, 5)).astype(np.float32)
    rows[0, 0] = 1 + 2**-23
    layer, table = th.nn.Linear(5, 1), passes.Table((rows,), spaces.Box(0, 2, (5,)), th.device("cpu"))
    assert table.n_rows(3000) == 2**5 + 1

    def network(inputs):
        return (layer(inputs).tanh()[:, 0],)

    both = network(th.tensor(rows[steps]))[0], table.take(steps).through(network)[0]
    th.testing.assert_close(*both)
    gradients = []
    for outputs in both:
        layer.zero_grad()
        outputs.exp().mean().backward()
        gradients.append(layer.weight.grad)
    th.testing.assert_close(*gradients)


def objective_for(risk, limits=()):
    warm_up = WarmUp()
    warm_up.begin([risk], share=0, afresh=True)
    return Objective(risk, limits, warm_up, centres=False)


def test_the_objective_places_a_tail_by_earlier_batches_too():
    objective, returns = objective_for(CVaR(0.1)), np.arange(40.0)
    objective.utilities(returns[5:], 0.1)
    np.testing.assert_allclose(objective.utilities(returns[:5], 0.1), CVaR(0.1).influence(returns[:10])[:5])
    objective = objective_for(MeanVariance(1))
    objective.utilities(returns[5:], 0.1)
    np.testing.assert_allclose(objective.utilities(returns[:5], 0.1), MeanVariance(1).influence(returns[:5]))


def test_only_a_broken_limit_gains_a_multiplier_and_the_state_is_json():
    limits, returns = [Limit(Std(), at_most=0.5), Limit(Std(), at_most=2)], np.random.default_rng(0).normal(size=500)
    objective, restored = objective_for(Mean(), limits), objective_for(Mean(), limits)
    objective.utilities(returns, 0.01)
    first = objective.multipliers[0]
    restored.load_state_dict(json.loads(json.dumps(objective.state_dict())))
    np.testing.assert_array_equal(objective.utilities(returns, 0.01), restored.utilities(returns, 0.01))
    assert objective.multipliers[0] > first > objective.multipliers[1] == 0


@pytest.mark.parametrize("progress", [0.1, 0.8])
def test_the_search_is_the_same_under_an_offset_other_units_and_an_equivalent_measure(progress):
    warm_up, returns = WarmUp(), np.random.default_rng(0).integers(4, size=500).astype(float)
    warm_up.progress = progress

    def centred(measure, returns):
        influence = warm_up.influence(measure, returns, 100)
        return influence - influence.mean()

    expected = centred(CVaR(0.1), returns)
    assert expected.std() > 0 == CVaR(0.1).influence(returns).std(), "ties leave the measure itself no gradient"
    np.testing.assert_allclose(centred(CVaR(0.1), 1000 + 64 * returns), 64 * expected, atol=1e-5)
    np.testing.assert_allclose(centred(Spectral(lambda p: (p / 0.1).clamp(max=1)), returns), expected, atol=1e-5)


def test_the_search_keeps_to_where_a_measure_is_defined():
    class LogUtility(RiskMeasure):
        def evaluate(self, returns, weights):
            return weights @ returns.log()

    returns = np.array([0.1, 1.0, 5.0])
    np.testing.assert_allclose(WarmUp().influence(LogUtility(), returns, 3), np.log(returns))


def test_the_critic_is_doubted_only_where_actions_predict_its_error():
    rng, trust, elapsed = np.random.default_rng(0), Trust(), np.tile(np.arange(4), 500)
    for _ in range(10):
        deviations = rng.normal(size=(2000, 4))
        gaps = rng.normal(size=2000) + 0.3 * deviations[:, 0] * (elapsed == 0)
        doubts = trust.doubt(gaps, deviations, np.ones((2000, 1)), elapsed)
    assert doubts[0] > 0.9
    assert doubts[1:4].max() < 0.3


def test_the_critic_is_tested_alike_on_a_vector_and_on_a_dict_that_holds_it():
    vector = spaces.Box(-1, 1, (2,))
    env = make_vec_env(lambda: Scripted(observation_space=spaces.Dict({"vector": vector})))
    buffer = collect(env, BatchSize(5))
    in_a_dict = _state_features(buffer)
    buffer.observations, buffer.observation_space = buffer.observations["vector"], vector
    np.testing.assert_array_equal(in_a_dict, _state_features(buffer))


def test_a_new_policy_starts_hot_and_a_trained_one_does_not():
    env = make_vec_env(lambda: Scripted(action_space=spaces.Discrete(3)))
    policy, temperatures = policy_for(env), []
    for bias in (0, 10):
        policy.action_net.bias.data[0] = bias
        buffer, temperature = collect(env, BatchSize(50), Sampler(policy, np.random.default_rng(0))), Temperature()
        temperature.begin(afresh=True)
        temperatures.append([temperature.cool(buffer, progress) for progress in (0, 1)])
    assert temperatures[0][0] > 1 > 0.01 > max(temperatures[0][1], *temperatures[1])


def test_action_noise_that_a_cap_took_comes_back():
    noise, log_std = ActionNoise(), th.tensor([0.0, -1.0])
    noise.begin(log_std)
    log_std[1] -= 3
    noise.narrow(log_std, 0.95)
    assert log_std.tolist() == pytest.approx([-1.4, -4])
    noise.begin(log_std)
    assert log_std.tolist() == pytest.approx([0, -4])


def test_settings_keep_what_the_user_gave():
    env = make_vec_env(Scripted, 2)
    buffer = collect(env, BatchSize(4))
    given = {"gae_lambda": 0.3, "batch_size": 5, "n_epochs": 7, "clip_range": 0.1, "target_kl": 0.5}
    plan = Settings(Arguments(many_steps=True, learning_rate=lambda left: left, ent_coef=0.2, **given), env, 1000)
    expected = given | {"learning_rate": 0.25, "critic_learning_rate": 0.25, "entropy_weight": 0.2}
    assert expected.items() <= plan.for_update(buffer, 0.9, 0.25)._asdict().items()
    default = Settings(Arguments(), env, 1000)
    assert [default.for_update(buffer, done, 1).learning_rate for done in (0, 1)] == [0.005, 0]


def test_no_private_torch_name_is_used():
    source = "".join(path.read_text() for path in Path(sb3_risk.__file__).parent.rglob("*.py"))
    assert not re.findall(r"\b(?:th|torch|nn)(?:\.\w+)*\.(?:_[a-zA-Z]\w*|ops\b)|\._\w*hooks", source)
