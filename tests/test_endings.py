"""How a run closes: its randomness goes unless it is needed, and it ends no worse than it has been."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.scoring import sampled_policy
from sb3_risk import R2PG, Limit, RiskPPO
from sb3_risk.learning.endings import AverageWeights, BestWeights
from sb3_risk.learning.warm_up import WarmUp
from sb3_risk.measures import CVaR, Mean, MeanVariance, Std
from sb3_risk.measures.sample import Sample
from sb3_risk.outcomes import Cost
from sb3_risk_envs import ArrayEnv, Dynamics, Hedging


class Blind(Dynamics):
    """Two steps that look alike. `pay(first, second, rng)` is the return for their actions."""

    horizon, observation_space = 2, spaces.Discrete(1)

    def __init__(self, action_space, pay):
        self.action_space, self.pay = action_space, pay

    action_space = None

    def start(self, n_lanes, rng):
        return {"time": np.zeros(n_lanes, int), "first": np.zeros(n_lanes)}

    def observe(self, state):
        return 0 * state["time"]

    def step(self, state, actions, rng):
        state["time"] += 1
        ended, actions = state["time"] == 2, actions.reshape(len(actions)).astype(float)
        state["first"] = np.where(ended, state["first"], actions)
        return ended * self.pay(state["first"], actions, rng), ended


def stakes(first, second, rng):
    """Under `MeanVariance(1)` the best stake is 6."""
    return (first + second) / 12 * rng.normal(2, 1, len(first))


def chances(model):
    return sampled_policy(model)([0])[0]


@pytest.mark.parametrize("algorithm", [RiskPPO, R2PG])
def test_a_policy_stays_random_where_that_is_best(algorithm):
    env = ArrayEnv(Blind(spaces.Discrete(2), lambda first, second, _: 3.0 * (first > second) + (first == 1)))
    neutral = {"risk_aversion": 0} if algorithm is R2PG else {}
    # 3p(1 − p) + p is largest at two thirds.
    assert chances(algorithm("MlpPolicy", env, seed=0, **neutral).learn(60_000))[1] == pytest.approx(2 / 3, abs=0.08)


def test_a_quantity_among_many_values_is_found_and_its_noise_comes_back_for_the_next_run():
    env = ArrayEnv(Blind(spaces.Discrete(21), stakes))
    model, seen = RiskPPO("MlpPolicy", env, risk=MeanVariance(1), seed=0).learn(200_000), []
    sharp = chances(model)
    assert sharp[5:8].sum() > 0.99
    model.learn(1000, lambda *_: seen.append(chances(model)))
    assert seen[0].max() < sharp.max() - 0.05
    np.testing.assert_allclose(chances(model), sharp, atol=1e-4)


@pytest.mark.parametrize("asked", [{"ent_coef": 0.01}, {"narrow_noise": False}, {"limits": [Limit(Std(), at_most=9)]}])
def test_randomness_that_was_asked_for_or_that_a_limit_may_need_is_left(asked):
    env = ArrayEnv(Blind(spaces.Discrete(3), stakes))
    assert RiskPPO("MlpPolicy", env, seed=0).learn(5000).sharpening.withheld > 0
    assert RiskPPO("MlpPolicy", env, seed=0, **asked).learn(5000).sharpening.withheld == 0


@pytest.mark.parametrize(("high", "best", "budget"), [(9, 6, 200_000), (4, 4, 50_000)])
def test_an_optimum_inside_a_box_or_on_its_edge_is_reached(high, best, budget):
    env = ArrayEnv(Blind(spaces.Box(0, high, (1,)), stakes))
    model = RiskPPO("MlpPolicy", env, risk=MeanVariance(1), seed=0).learn(budget)
    # Inside the box, a stake that is off by a tenth costs 1% of the objective.
    assert model.predict(0)[0].item() == pytest.approx(best, rel=0.1 * (best < high))


def ends_on(score, risk=None):
    """The weight that 100 batches end on, if each adds 1 to it and plays episodes around `score(weight, batch)`."""
    policy, rng = th.nn.Linear(1, 1), np.random.default_rng(0)
    ending = BestWeights(policy, risk or CVaR(0.5))
    policy.bias.data.zero_()
    for batch in range(1, 101):
        values = rng.normal(score(policy.bias.item(), batch), 1, 50)
        policy.bias.data += 1
        ending.add(Sample({None: values, Cost(): values}), batch / 100)
    return policy.bias.item()


def test_a_run_that_has_become_worse_goes_back_and_closes_from_there():
    assert ends_on(lambda weight, _: -abs(weight - 35) / 5) == pytest.approx(35 + 10, abs=1)
    assert ends_on(lambda weight, _: abs(weight - 35) / 5, Mean().of(Cost())) == pytest.approx(35 + 10, abs=1)
    assert ends_on(lambda weight, _: weight / 50 - 5 * (weight > 90)) == 85


def test_neither_noise_nor_a_harder_env_undoes_a_run():
    assert ends_on(lambda *_: 0) == 100
    assert ends_on(lambda weight, batch: weight / 10 - 20 * (batch > 50)) == 85


def test_a_run_under_limits_ends_on_its_average_closing_weights():
    policy = th.nn.Linear(1, 1)
    ending = AverageWeights(policy)
    for batch in range(1, 101):
        policy.bias.data.fill_(batch)
        ending.add(Sample(), batch / 100)
    assert policy.bias.item() == pytest.approx(95.5)


def test_the_weights_that_are_averaged_all_had_the_same_input_scaling_and_only_then_can_pressure_build():
    """No policy meets this limit."""
    seen = []

    class Watched(RiskPPO):
        def train(self):
            super().train()
            shift = self.policy.features_extractor.standardize.shift
            seen.append((shift.tolist(), *self.objective.limit_pressures.values()))

    env, limits = ArrayEnv(Hedging(horizon=2)), [Limit(Std(), at_most=1e-3)]
    model = Watched("MlpPolicy", env, limits=limits, n_episodes=64, n_epochs=1, risk_warmup=0, seed=0)
    with pytest.warns(UserWarning, match="missed"):
        model.learn(8000)
    shifts, pressures = zip(*seen, strict=True)
    assert shifts[len(seen) // 4] != shifts[-len(seen) // 4] == shifts[-1]
    assert max(pressures[: len(seen) // 2]) == 3 < pressures[-1]


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1000, 1), (-5, 1e-4), (0, 1e6)])
def test_the_search_is_long_only_where_returns_tie_or_are_few(offset, unit):
    def batches_needed(values):
        warm_up, n_batches = WarmUp(), 0
        warm_up.begin([CVaR(0.1)], 1, afresh=True)
        while warm_up.progress < 1:
            warm_up.advance(0.01, [offset + unit * values])
            n_batches += 1
        return n_batches

    smooth = np.random.default_rng(0).lognormal(size=1000)
    assert batches_needed(smooth) < 10
    lumpy = smooth[:50], smooth.round(1), smooth.clip(min=0.7) + 1e-4 * smooth[::-1], 0 * smooth
    assert [batches_needed(values) for values in lumpy] == [100] * 4


def test_weights_that_are_set_bring_no_stale_noise_into_the_next_run():
    model, seen = RiskPPO("MlpPolicy", ArrayEnv(Blind(spaces.Box(0, 9, (1,)), stakes)), 0.0, seed=0), []
    untrained = copy.deepcopy(model.get_parameters())
    for parameters in (untrained, copy.deepcopy(model.learn(1000).get_parameters())):
        model.set_parameters(parameters)
        model.learn(1000, lambda *_: seen.append(model.policy.log_std.item()))
    assert seen == pytest.approx([-0.5, -0.5], abs=1e-5)
