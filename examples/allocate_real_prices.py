"""Allocate over 20 S&P 500 stocks, trained before 2016 and tested after.

The prices ship with skfolio: pip install skfolio
"""

from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
from skfolio import RiskMeasure
from skfolio.datasets import load_sp500_dataset
from skfolio.optimization import MeanRisk
from stable_baselines3 import PPO

from sb3_risk import RiskPPO, evaluate_risk, make_batched_env
from sb3_risk.measures import CVaR, MeanCVaR
from sb3_risk_envs import backtest, plot_backtest

SPLIT = "2016-01-01"


def main(total_timesteps=3_000_000, ppo_timesteps=3_000_000, seed=0):
    prices = load_sp500_dataset()
    settings = {"prices": prices, "split": SPLIT, "cost": 0.001}
    env = gym.make("Allocation-v0", **settings)
    market, risk = env.unwrapped.dynamics, MeanCVaR(0.05, weight=0.2)

    least_cvar = MeanRisk(risk_measure=RiskMeasure.CVAR).fit(prices[prices.index < SPLIT].pct_change().dropna())
    ppo = PPO("MlpPolicy", make_batched_env("Allocation-v0", 64, settings), n_steps=120, batch_size=960, seed=seed)
    policies = {
        "RiskPPO": RiskPPO("MlpPolicy", env, risk=risk, seed=seed).learn(total_timesteps, progress_bar=True),
        "PPO": ppo.learn(ppo_timesteps),
        "equal weights": market.equal_weights,
        "minimum CVaR": partial(market.fixed_weights, weights=least_cvar.weights_),
    }

    tables, rows = {name: backtest(policy, env) for name, policy in policies.items()}, {}
    test_env = gym.make("Allocation-v0", **settings, period="test")
    for name, table in tables.items():
        daily = np.diff(np.log(table["wealth"]), prepend=0)
        rows[name] = {
            "objective, train": evaluate_risk(policies[name], env, 4000, deterministic=True, seed=0).score(risk),
            "objective, test": evaluate_risk(policies[name], test_env, 4000, deterministic=True, seed=0).score(risk),
            "final wealth": table["wealth"].iloc[-1],
            "worst drawdown": table["drawdown"].min(),
            "daily CVaR(0.05)": CVaR(0.05)(daily),
            "costs paid": table["cost"].sum(),
        }
    results = pd.DataFrame(rows).T
    print(results.to_string(float_format="{:.3f}".format))
    plot_backtest(tables).savefig("backtest.png", dpi=120)
    return results


if __name__ == "__main__":
    main()
