"""Hedge a short call under costs of 0.5%, beside the textbook rules."""

from functools import partial

import gymnasium as gym

from sb3_risk import RiskPPO, compare, evaluate_risk
from sb3_risk.measures import CVaR


def main(total_timesteps=None):
    env = gym.make("Hedging-v0", cost=0.005)
    model = RiskPPO("MlpPolicy", env, risk=CVaR(0.05), seed=0).learn(total_timesteps, progress_bar=True)

    market = env.unwrapped.dynamics
    policies = {
        "RiskPPO": model,
        "delta": market.delta_hedge,
        "Whalley-Wilmott": partial(market.whalley_wilmott, risk_aversion=10),
    }
    comparison = compare({name: evaluate_risk(policy, env, 20_000, seed=0) for name, policy in policies.items()})
    print(comparison.summary())
    comparison.plot().figure.savefig("hedging.png")
    return comparison.reports[0]


if __name__ == "__main__":
    main()
