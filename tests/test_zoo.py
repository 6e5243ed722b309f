import subprocess
import sys

import numpy as np
import pandas as pd
import yaml

from sb3_risk import Limit, RiskPPO
from sb3_risk.measures import CVaR, Mean, Std
from sb3_risk.zoo import launcher
from tests.helpers import every_algorithm

ENV = ["--env", "Portfolio-v0", "--eval-episodes", "200"]


def zoo(folder, *arguments):
    command = [sys.executable, "-m", "sb3_risk.zoo", *arguments]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_train_then_enjoy(tmp_path):
    (tmp_path / "mine.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 1e4, learning_rate: 1e-3, risk: CVaR(0.5)}"
    )
    zoo(tmp_path, "train", *ENV, "--conf-file", "mine.yml", "--eval-freq", "2000")
    run = tmp_path / "logs/riskppo/Portfolio-v0_1"
    evaluations, best = np.load(run / "evaluations.npz"), RiskPPO.load(run / "best_model")
    assert (best.risk, best.lr_schedule(1)) == (CVaR(0.5), 1e-3)
    assert best.num_timesteps == evaluations["timesteps"][np.argmax(list(map(CVaR(0.5), evaluations["results"])))]
    assert "Mean reward" in zoo(tmp_path, "enjoy", "--env", "Portfolio-v0", "-n", "100", "--no-render")

    zoo(tmp_path, "train", *ENV, "--trained-agent", str(run / "best_model.zip"), "-n", "100")
    assert RiskPPO.load(tmp_path / "logs/riskppo/Portfolio-v0_2/Portfolio-v0.zip").risk == CVaR(0.5)


def test_limits_alone_leave_the_mean_as_the_objective(tmp_path):
    zoo(tmp_path, "train", *ENV, "-n", "100", "--hyperparams", "limits:[Limit(Std(),at_most=9)]")
    model = RiskPPO.load(tmp_path / "logs/riskppo/Portfolio-v0_1/Portfolio-v0.zip")
    assert (model.risk, model.limits) == (Mean(), [Limit(Std(), at_most=9)])


def test_tuning_maximises_the_risk_objective(tmp_path):
    tuning = ["--optimize", "--n-trials", "2", "--no-optim-plots", "-n", "3000", "--hyperparams", "risk_aversion:50"]
    zoo(tmp_path, "train", "--algo", "r2pg", *ENV, *tuning)
    # The mean return is about 9, and the variance about 10.
    assert pd.read_csv(next(tmp_path.glob("logs/r2pg/report*.csv")))["value"].between(-1500, -100).all()


@every_algorithm
def test_every_algorithm_ships_hyperparameters_that_it_accepts(algorithm):
    assert launcher.ALGORITHMS[algorithm.__name__.lower()] is algorithm
    for entry in yaml.safe_load((launcher.HYPERPARAMS / f"{algorithm.__name__.lower()}.yml").read_text()).values():
        settings = {name: value for name, value in entry.items() if name not in ("n_timesteps", "n_envs")}
        algorithm(env=None, _init_setup_model=False, **settings)
