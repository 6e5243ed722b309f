"""A run keeps to its budget of steps and of memory, and its verdicts are on the policy that it returns."""

import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_risk import Limit, MeanVarPG, RiskPG, RiskPPO, make_batched_env
from sb3_risk.measures import CVaR, Mean, Std
from tests.helpers import Batches, Crashes, Scripted, every_episodic, small, weights

pytestmark = pytest.mark.filterwarnings("ignore:The limit")


@every_episodic
@pytest.mark.parametrize(
    ("env", "in_progress"),
    [
        (lambda: "Portfolio-v0", 50),
        (lambda: "AmericanOption-v0", 20),
        (lambda: make_batched_env("Hedging-v0", 512), 512),
        (Crashes, 20),
        (lambda: make_vec_env(Crashes, 4), 4 * 20),
    ],
)
def test_a_run_overshoots_only_by_the_episodes_in_progress(algorithm, env, in_progress):
    model = small(algorithm, env(), n_episodes=None).learn(1111)
    assert 1111 <= model.lifetime_timesteps <= model.num_timesteps < 1111 + in_progress


@pytest.mark.parametrize("algorithm", [RiskPPO, RiskPG])
def test_a_deep_tail_is_pooled_over_updates(algorithm):
    batches = Batches()
    model = small(algorithm, "Portfolio-v0", risk=CVaR(0.005), n_episodes=None).learn(20_000, batches)
    assert model.num_timesteps == 20_000
    assert max(map(len, batches.returns)) < 20
    assert len(model.objective.recent_returns) >= 100


@pytest.mark.parametrize(
    ("env", "alpha", "budget", "needed"),
    [("Pendulum-v1", 0.01, 2048, "20,000"), ("Portfolio-v0", 0.001, 1000, "50,000")],
)
@pytest.mark.parametrize("as_limit", [False, True])
def test_a_budget_that_cannot_show_the_tail_is_refused_first(env, alpha, budget, needed, as_limit):
    objective = {"limits": [Limit(CVaR(alpha), at_least=0)]} if as_limit else {"risk": CVaR(alpha)}
    model = RiskPPO("MlpPolicy", env, **objective)
    with pytest.raises(ValueError, match=f"at least {needed} steps"):
        model.learn(budget)
    assert model.num_timesteps == model.lifetime_timesteps == 0


def test_without_a_time_limit_the_refusal_comes_before_the_first_update():
    model = small(RiskPPO, Scripted([1] * 30, noise=1), risk=CVaR(0.01), n_episodes=None)
    before = weights(model)
    with pytest.raises(ValueError, match="at least 3,000 steps"):
        model.learn(1000)
    assert th.equal(weights(model), before)


def test_a_time_limit_that_episodes_seldom_reach_refuses_nothing():
    assert RiskPPO("MlpPolicy", "CartPole-v1", risk=CVaR(0.1), seed=0).learn(1500).num_timesteps < 2000


def test_the_verdict_is_from_episodes_that_the_returned_policy_played():
    class Players(Batches):
        def _on_rollout_end(self):
            super()._on_rollout_end()
            players.append(weights(self.model))

    limit, players, batches = Limit(Std(), at_most=0.1), [], Players()
    model = RiskPPO("MlpPolicy", "AmericanOption-v0", limits=[limit], seed=0).learn(30_000, batches)
    own = [
        returns for returns, player in zip(batches.returns, players, strict=True) if th.equal(player, weights(model))
    ]
    assert model.verdicts == [limit.judge(np.concatenate(own))]
    assert model.verdicts[0].n_episodes > 200
    assert model.num_timesteps < 30_020


def test_verdicts_are_warned_of_and_saved(tmp_path):
    limits = [Limit(Mean(), at_least=5), Limit(Mean(), at_least=-5)]
    with pytest.warns(UserWarning, match=r"limit Mean\(\) >= 5 is missed") as caught:
        model = RiskPPO("MlpPolicy", "AmericanOption-v0", limits=limits, seed=0).learn(30_000)
    assert len(caught) == 1
    assert "reach" not in str(caught[0].message)
    assert ([verdict.status for verdict in model.verdicts], model.unmet_limits) == (["missed", "met"], ["Mean() >= 5"])
    model.save(tmp_path / "model")
    loaded = RiskPPO.load(tmp_path / "model")
    assert (loaded.verdicts, loaded.unmet_limits) == (model.verdicts, model.unmet_limits)

    # Once the weights have moved on, those episodes say nothing about them.
    with warnings.catch_warnings(action="ignore"):
        model.learn(30_000, lambda *_: model.num_timesteps < 5000)
    assert [(verdict.status, verdict.n_episodes) for verdict in model.verdicts] == [("undecided", 0)] * 2


PEAK = """
import resource, numpy as np, torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.env_util import make_vec_env
from sb3_risk import RiskPPO
from tests.helpers import Scripted
torch.set_num_threads(1)
def run(n_steps):
    space = {space}
    space.sample = lambda fixed=space.sample(), draw=space.sample: fixed if space.shape else draw()
    env = make_vec_env(lambda: Scripted([1] * n_steps, 1, space, Discrete(2)), 8)
    RiskPPO("MlpPolicy", env, n_episodes=8, n_epochs=1, policy_kwargs=dict(net_arch=[4])).learn(16 * n_steps)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(-run({short}) + run({long}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize(
    ("space", "short", "long", "most"),
    [
        ("Box(0, 255, (4, 84, 84), np.uint8)", 40, 400, 2 * 8 * 400 * 4 * 84 * 84),
        ("Discrete(100_000)", 10, 60, 60e6),
    ],
)
def test_memory_grows_by_at_most_twice_the_observations(space, short, long, most):
    code = PEAK.format(space=space, short=short, long=long)
    assert int(subprocess.check_output([sys.executable, "-c", code])) < most


def test_a_batch_that_memory_cannot_hold_is_refused_first():
    env = gym.wrappers.TimeLimit(Scripted([1] * 100, observation_space=spaces.Box(0, 1, (10_000,))), 100)
    model = small(RiskPPO, env, n_episodes=10_000_000)
    with pytest.raises(ValueError, match="GB, and memory has too little room"):
        model.learn(1)
    assert model.num_timesteps == 0


def test_a_verdict_counts_no_episode_twice():
    batches, limits = Batches(), [Limit(Std(), at_most=1)]
    model = small(RiskPPO, "Hedging-v0", n_episodes=128, limits=limits).learn(128 * 30 * 10, batches)
    assert model.verdicts[0].n_episodes == len(batches.returns[-1]) == 128
    assert abs(np.corrcoef(batches.returns[-1].reshape(2, -1))[0, 1]) < 0.5


def test_a_large_batch_leaves_the_verdict_its_share():
    model = small(RiskPPO, "Portfolio-v0", n_episodes=None, n_steps=4000, limits=[Limit(Std(), at_most=1)])
    assert (model.learn(10_000).num_timesteps, model.verdicts[0].n_episodes) == (10_000, 20)


def test_other_limits_on_load_are_undecided(tmp_path):
    small(RiskPPO, "Portfolio-v0").save(tmp_path / "model")
    model = RiskPPO.load(tmp_path / "model", limits=[Limit(Mean(), at_least=7)])
    assert (model.verdicts[0].status, model.unmet_limits) == ("undecided", ["Mean() >= 7"])


@pytest.mark.parametrize("env", [Scripted, lambda: "Portfolio-v0"])
def test_no_budget_cuts_a_batch_to_where_it_sees_no_risk(env):
    assert small(MeanVarPG, env(), n_episodes=None).learn(1).rollout_buffer.n_episodes == 2


def test_another_envs_returns_leave_the_pool():
    model = small(RiskPPO, Scripted([1000])).learn(30)
    model.set_env(Scripted([1]))
    assert set(model.learn(1).objective.recent_returns) == {1}
