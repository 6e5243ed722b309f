import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import ray
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy

from sb3_risk import R2PG, Limit, RiskPPO, frontier
from sb3_risk.measures import CVaR, Mean, MeanVariance, RiskMeasure, Std

QUICK = {"seeds": 2, "total_timesteps": 500, "n_eval_episodes": 400, "n_jobs": 1}
PAY = {}

pytestmark = pytest.mark.filterwarnings("ignore:Too few episodes")


class Lock(gym.Env):
    """Action 1 at each of 20 steps opens it, which random actions all but never do. Action 2 is forbidden."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(3)

    def action_masks(self):
        return np.array([True, True, False])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action != 2
        self.turns += 1
        opened = self.turns == 20
        noise = (self.np_random if PAY["seeded"] else np.random.default_rng()).standard_normal()
        reward = noise + PAY["prize" if opened else "step"]
        return np.zeros(1, np.float32), reward, bool(opened or action == 0), False, {}


class Capped(RiskMeasure):
    def evaluate(self, returns, weights):
        return weights @ returns.clamp(max=PAY["cap"])


class OwnPolicy(MaskableActorCriticPolicy):
    def extract_features(self, *args, **kwargs):
        return super().extract_features(*args, **kwargs) + PAY["feature"]


@pytest.fixture
def trained(monkeypatch):
    """The seeds of the runs that train. In place of learning, a model is told to take action 1."""
    seeds = []

    def learn(model, *args):
        seeds.append(model.seed)
        with th.no_grad():
            model.policy.action_net.bias[1] = 20
        return model

    monkeypatch.setattr(RiskPPO, "learn", learn)
    PAY.update(step=1, prize=5, seeded=True, cap=1000, rate=1e-3, feature=0)
    return seeds


def sweep_lock(directory, levels=None, **settings):
    settings = {"seeds": 1, "n_eval_episodes": 4, "alpha": 0.5, "n_jobs": 1, "directory": directory} | settings
    return frontier(Lock, levels or [Mean()], **settings)


def write_prices(file, moves):
    pd.DataFrame({"A": np.exp(np.cumsum(moves))}, pd.bdate_range("2020-01-01", periods=len(moves))).to_csv(file)


def test_more_aversion_trades_mean_for_less_spread():
    levels = [Mean(), MeanVariance(5), Limit(Std(), at_most=5)]
    result = frontier(gym.make("AmericanOption-v0", horizon=8), levels, seeds=1, total_timesteps=150_000, n_jobs=1)
    neutral, averse, slack = (row for _, row in result.table.iterrows())
    assert averse["std"] < 0.8 * neutral["std"]
    assert averse["mean"] < neutral["mean"] == pytest.approx(slack["mean"], rel=0.05)
    assert result.models[1].risk == MeanVariance(5)
    assert result.plot("CVaR").get_ylabel() == "Mean return"


def test_a_failed_or_interrupted_sweep_keeps_its_runs_and_resumes(tmp_path, monkeypatch):
    learn, trained, trouble = R2PG.learn, [], {2: RuntimeError("diverged"), 3: KeyboardInterrupt()}

    def learn_or_fail(model, *args):
        if model.risk_aversion in trouble:
            raise trouble[model.risk_aversion]
        trained.append(model.risk_aversion)
        return learn(model, *args)

    def sweep():
        return frontier("Portfolio-v0", [1, 2, 3], algorithm=R2PG, directory=tmp_path, **QUICK)

    monkeypatch.setattr(R2PG, "learn", learn_or_fail)
    with pytest.raises(KeyboardInterrupt):
        sweep()
    del trouble[3]
    with pytest.warns(UserWarning, match="diverged"):
        assert list(sweep().failures) == ["2, seed 0", "2, seed 1"]
    trouble.clear()
    assert len(sweep().table) == 6
    assert trained == [1, 1, 3, 3, 2, 2]


def test_a_sweep_resumes_in_another_process_until_its_price_file_changes(tmp_path):
    file, folder = tmp_path / "prices.csv", tmp_path / "runs"
    settings = QUICK | {"seeds": 1, "env_kwargs": {"prices": str(file), "horizon": 5}, "directory": str(folder)}
    code = f"from sb3_risk import *; frontier('Allocation-v0', [measures.Mean()], **{settings})"

    write_prices(file, [0.05] * 50)
    subprocess.run([sys.executable, "-c", code], check=True)
    stored = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    rising = frontier("Allocation-v0", [Mean()], **settings)
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == stored
    write_prices(file, [-0.05] * 50)
    falling = frontier("Allocation-v0", [Mean()], **settings)
    assert falling.table["mean"].item() < 0 < rising.table["mean"].item()


def test_a_scripts_own_classes_resume_in_another_process(tmp_path):
    code = f"""
import gymnasium as gym
from sb3_risk import frontier, measures
class Tagged(gym.RewardWrapper):
    def reward(self, reward): return reward * ("a" in {{"a", "b", "c"}})
frontier(
    lambda: Tagged(gym.make("CartPole-v1", max_episode_steps=3)), [measures.Spectral(lambda p: p**0.5)], seeds=1,
    total_timesteps=2000, n_eval_episodes=50, n_jobs=1, directory={str(tmp_path)!r},
    learning_rate=lambda left: left / 99,
)
"""
    seen = []
    for hash_seed in "12":
        subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONHASHSEED": hash_seed})
        seen.append({path: path.stat().st_mtime_ns for path in tmp_path.iterdir()})
    assert seen[0] == seen[1]


@pytest.mark.filterwarnings("ignore:.*trained again")
@pytest.mark.parametrize(("edit", "gain"), [({"step": 2}, 19), ({"prize": 15}, 10)])
def test_an_edited_env_is_never_answered_from_the_store(edit, gain, trained, tmp_path):
    before = sweep_lock(tmp_path)
    pd.testing.assert_frame_equal(sweep_lock(tmp_path).table, before.table)
    assert len(trained) == 1
    PAY.update(edit)
    assert sweep_lock(tmp_path).table["mean"].item() == pytest.approx(before.table["mean"].item() + gain)


@pytest.mark.parametrize("edit", [{"cap": 2000}, {"rate": 1e-2}, {"feature": 1}])
def test_an_edited_measure_schedule_or_policy_is_trained_again(edit, trained, tmp_path):
    for change in ({}, {}, edit):
        PAY.update(change)
        sweep_lock(tmp_path, [Capped()], policy=OwnPolicy, learning_rate=lambda left: left * PAY["rate"])
    assert len(trained) == 2


def test_an_env_that_ignores_its_seed_is_never_resumed(trained, tmp_path):
    PAY["seeded"] = False
    for _ in range(2):
        with pytest.warns(UserWarning, match="none is reused"):
            sweep_lock(tmp_path)
    assert len(trained) == 2


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda whole: whole[: len(whole) // 2], lambda whole: whole[:999] + b"?!" + whole[1001:]]
)
def test_a_damaged_result_is_trained_again(damage, trained, tmp_path):
    before = sweep_lock(tmp_path, seeds=2)
    path = min(tmp_path.iterdir())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match="cannot be read"):
        pd.testing.assert_frame_equal(sweep_lock(tmp_path, seeds=2).table, before.table)
    assert len(trained) == 3


def test_a_stale_result_is_not_returned_when_its_retraining_fails(trained, tmp_path, monkeypatch):
    sweep_lock(tmp_path)
    PAY["prize"] = 15
    monkeypatch.setattr(RiskPPO, "learn", lambda *args: 1 / 0)
    with pytest.raises(RuntimeError, match="Every run failed"):
        sweep_lock(tmp_path)


def test_allocation_is_scored_on_its_test_period(tmp_path):
    write_prices(tmp_path / "prices.csv", [0.05] * 80 + [-0.05] * 20)
    kwargs = {"prices": str(tmp_path / "prices.csv"), "horizon": 5}

    def mean(env, **settings):
        return frontier(env, [Mean()], **QUICK | {"seeds": 1} | settings).table["mean"].item()

    assert mean("Allocation-v0", env_kwargs=kwargs) < 0
    assert mean(gym.make("Allocation-v0", **kwargs)) < 0
    assert mean(lambda: gym.make("sb3_risk/Allocation-v0", **kwargs)) < 0
    assert mean("Allocation-v0", env_kwargs=kwargs, eval_env_kwargs={"period": "train"}) > 0
    assert mean("Allocation-v0", env_kwargs=kwargs, eval_env=gym.make("Allocation-v0", **kwargs)) > 0
    with pytest.raises(ValueError, match="Pass eval_env"):
        mean(lambda: gym.make_vec("Allocation-v0", 2, **kwargs))


def test_the_table_and_the_plot_show_each_verdict(trained, tmp_path):
    # The return is normal with mean 24 and variance 20, so its worst quarter averages 24 − 1.27·√20 = 18.3.
    levels = [Limit(CVaR(0.25), at_least=bound) for bound in (10, 18.3, 30)]
    result = sweep_lock(tmp_path, levels, n_eval_episodes=60)
    ax = result.plot()
    assert "CVaR(alpha=0.25)" in ax.get_xlabel()
    marks = [line for line in ax.lines if line.get_marker() != "None"]
    assert [(mark.get_marker(), mark.get_markerfacecolor()) for mark in marks] == [
        ("o", "C0"),
        ("o", "white"),
        ("x", "C2"),
    ]
    table = result.table
    assert table["verdict"].tolist() == ["met", "undecided", "missed"]
    assert table["limits_met"].tolist() == [True, False, False]
    assert ((table["limit_low"] < 18.3) & (table["limit_high"] > 18.3)).all()
    assert marks[0].get_xdata() == table["limit_value"][0]
    assert "undecided" in result.summary()


@pytest.mark.parametrize("backend", ["loky", "ray"])
def test_every_backend_gives_the_same_table(backend):
    gym.register(f"OnlyHere-{backend}-v0", gym.spec("Portfolio-v0").entry_point)
    alone = frontier(gym.make("Portfolio-v0", horizon=5), [Mean()], **QUICK)
    if backend == "ray":
        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    try:
        parallel = frontier(
            f"OnlyHere-{backend}-v0", [Mean()], env_kwargs={"horizon": 5}, **QUICK | {"n_jobs": 2, "backend": backend}
        )
    finally:
        ray.shutdown()
    pd.testing.assert_frame_equal(alone.table, parallel.table)


def test_a_number_is_no_level_for_risk_ppo():
    with pytest.raises(TypeError, match="takes measures"):
        frontier("Portfolio-v0", [1.0])
