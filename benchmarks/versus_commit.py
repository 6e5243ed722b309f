"""This tree's training speed beside that of a commit: python -m benchmarks.versus_commit [commit] [--rounds N]

Each run is a new process with default settings, and the two trees take turns. Run it on an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

CASES = {
    "portfolio": ("RiskPPO", "Portfolio-v0", "risk=MeanVariance(1)", 3_000_000),
    "option": ("RiskPPO", "AmericanOption-v0", "risk=CVaR(0.25)", None),
    "hedging": ("RiskPPO", "Hedging-v0", "risk=CVaR(0.05)", 4_000_000),
    "CartPole": ("RiskPPO", "CartPole-v1", "risk=MeanGini(1)", 150_000),
    "R2PG on the portfolio": ("R2PG", "Portfolio-v0", "risk_aversion=1", None),
}
RUN = """
import time, sb3_risk
from sb3_risk.measures import *
model = sb3_risk.{}("MlpPolicy", {!r}, {}, seed={seed})
start = time.perf_counter()
print(model.learn({}).num_timesteps / (time.perf_counter() - start))
"""


def steps_a_second(tree, case, seed):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(Path(tree) / "envs")])}
    return float(subprocess.check_output([sys.executable, "-P", "-c", RUN.format(*case, seed=seed)], env=variables))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="7312e16")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, here = parser.parse_args(), Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as there:
        archive = subprocess.check_output(["git", "archive", arguments.commit], cwd=here)
        subprocess.run(["tar", "-x", "-C", there], input=archive, check=True)
        for name, case in CASES.items():
            rates = [[steps_a_second(tree, case, seed) for tree in (here, there)] for seed in range(arguments.rounds)]
            (ours, theirs), ratios = np.median(rates, 0), np.divide(*np.transpose(rates))
            spread = f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"
            print(f"{name}: {ours:,.0f} / {theirs:,.0f} steps/s = {spread}", flush=True)
