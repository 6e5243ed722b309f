import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import ray

from sb3_risk import R2PG, Limit, frontier
from sb3_risk.measures import Mean, MeanVariance, Std

QUICK = {"seeds": 2, "total_timesteps": 500, "n_eval_episodes": 400, "n_jobs": 1}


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

    def write_prices(drift):
        pd.DataFrame({"A": np.exp(drift * np.arange(50))}, pd.bdate_range("2020-01-01", periods=50)).to_csv(file)

    write_prices(0.05)
    subprocess.run([sys.executable, "-c", code], check=True)
    rising = frontier("Allocation-v0", [Mean()], **settings)
    assert len(list(folder.iterdir())) == 1
    write_prices(-0.05)
    falling = frontier("Allocation-v0", [Mean()], **settings)
    assert falling.table["mean"].item() < 0 < rising.table["mean"].item()


def test_runs_are_known_by_their_settings_in_any_process():
    code = """
from sb3_risk.evaluation.fingerprint import fingerprint
class Mine: pass
def make(): return [lambda: Mine(HORIZON)]
for HORIZON in (1, 2): print(fingerprint((Mine(), {"make": lambda: make()})))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", code]).split() for _ in range(2))
    assert first == second
    assert first[0] != first[1]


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
