"""Time and memory of each algorithm, env and measure, from small inputs to large: python -m benchmarks.scaling"""

import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

import sb3_risk
from benchmarks.speed import rate, seconds
from sb3_risk import RiskEvalCallback, RiskPPO, evaluate_risk, make_batched_env, measures
from sb3_risk_envs import load_prices

PEAK_MEMORY = """
import gymnasium, sb3_risk
env, risk = gymnasium.make("Portfolio-v0", horizon={}), sb3_risk.measures.CVaR(0.1)
sb3_risk.RiskPPO("MlpPolicy", env, risk=risk, n_episodes={}).learn({})
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def random_prices(n_assets):
    moves = np.random.default_rng(0).normal(0, 0.01, (5000, n_assets))
    return pd.DataFrame(100 * np.exp(moves.cumsum(0)), pd.bdate_range("2000-01-03", periods=5000)).add_prefix("A")


def measure_times():
    names = [name for name in measures.__all__ if name not in ("RiskMeasure", "Spectral")]
    for measure in [*(getattr(measures, name)() for name in names), measures.Spectral(th.sqrt)]:
        samples = {size: np.random.default_rng(0).normal(size=size) for size in (10, 1000, 1_000_000)}
        times = {
            f"{label} of {size:,}": 1e3 * min(seconds(partial(function, sample)) for _ in range(3))
            for label, function in [("value", measure), ("influence", measure.influence)]
            for size, sample in samples.items()
        }
        yield type(measure).__name__, times


def env_costs():
    def step_seconds(step, actions):
        return seconds(lambda: [step(action) for action in actions]) / len(actions)

    for env_id in ("Portfolio-v0", "AmericanOption-v0", "Hedging-v0", "Allocation-v0"):
        kwargs = {"prices": random_prices(20)} if env_id == "Allocation-v0" else {}
        costs = {}
        for n_envs in (1, 512):
            env = make_batched_env(env_id, n_envs, kwargs)
            env.reset()
            actions = np.array([env.action_space.sample() for _ in range(n_envs)])
            costs[f"{n_envs} lanes"] = 1e6 * step_seconds(env.step, [actions] * 1000) / n_envs
        yield env_id, costs


def callback_rates():
    callbacks = {
        "none": None,
        "RiskEvalCallback": RiskEvalCallback("Portfolio-v0", eval_freq=200_000, verbose=0),
        "a function of each step": lambda *_: True,
    }
    for label, callback in callbacks.items():
        yield label, {"thousand steps a second": rate(RiskPPO("MlpPolicy", "Portfolio-v0"), 2_000_000, callback) / 1e3}


class CountingRiskPPO(RiskPPO):
    """Counts the steps that it learns from. A callback would keep finished lanes from resting."""

    n_kept = 0

    def train(self):
        self.n_kept += self.rollout_buffer.pos
        super().train()


def uneven_plain_envs():
    for label, wrap in [("bare", lambda env: env), ("under VecNormalize", VecNormalize)]:
        for n_envs in (1, 8, 64):
            model = CountingRiskPPO("MlpPolicy", wrap(make_batched_env("RiskyLunarLander-v0", n_envs)))
            steps_a_second, share = rate(model, 60_000), model.n_kept / model.num_timesteps
            yield f"{n_envs}, {label}", {"share kept": share, "kept a second": share * steps_a_second}


def algorithm_rates():
    names = ["Reinforce", "RiskPG", "MeanVarPG", "TamarPG", "SCPG", "MVP", "GiniPG", "R2PG", "RiskPPO"]
    envs = {f"horizon {horizon}": gym.make("Portfolio-v0", horizon=horizon) for horizon in (5, 50, 5000)}
    envs |= {"uneven": gym.make("AmericanOption-v0")}
    for name in names:
        make = partial(getattr(sb3_risk, name), "MlpPolicy")
        yield (
            name,
            {
                label: rate(make(env, n_episodes=32 if "5000" in label else 512), 300_000) / 1e3
                for label, env in envs.items()
            },
        )


def per_step_rates():
    for name, n_steps in [("MVPI", 8192), ("TRVO", 8192), ("MVPITD3", 1000)]:
        algorithm = getattr(sb3_risk, name)
        pair = {"ours": algorithm, "underlying": algorithm.__bases__[-1]}
        yield name, {label: rate(each("MlpPolicy", "Hedging-v0"), n_steps) for label, each in pair.items()}


def allocation_costs():
    for n_assets in (20, 200):
        with tempfile.TemporaryDirectory() as folder:
            random_prices(n_assets).to_csv(Path(folder) / "prices.csv")
            reading = seconds(lambda: load_prices(Path(folder) / "prices.csv"))
        env = gym.make("Allocation-v0", prices=random_prices(n_assets))
        stepping = seconds(partial(evaluate_risk, env.unwrapped.dynamics.equal_weights, env, 4096)) / (4096 * 60)
        training = 1e6 / rate(RiskPPO("MlpPolicy", env, n_episodes=128), 200_000)
        yield (
            f"{n_assets} assets",
            {"µs a step": 1e6 * stepping, "µs a step, training": training, "s to read 5,000 rows": reading},
        )


def peak_memory():
    for horizon, n_episodes, n_steps in [(50, 512, 2e6), (50, 512, 2e7), (50, 5120, 2e6), (500, 512, 2e6)]:
        peak = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY.format(horizon, n_episodes, n_steps)])
        yield f"horizon {horizon}, {n_episodes} episodes a batch, {n_steps:,.0f} steps", {"MB": int(peak) / 1024}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for heading, rows in {
        "Measures, in ms, by the number of returns": measure_times(),
        "A step of make_batched_env, in µs a lane": env_costs(),
        "Training, in thousands of steps a second": algorithm_rates(),
        "RiskPPO with a callback": callback_rates(),
        "Steps of the lander, by the number of envs": uneven_plain_envs(),
        "Per-step algorithms, in steps a second": per_step_rates(),
        "Allocation": allocation_costs(),
        "Peak memory": peak_memory(),
    }.items():
        print(f"\n{heading}\n{pd.DataFrame(dict(rows)).T.round(2).to_string()}", flush=True)
