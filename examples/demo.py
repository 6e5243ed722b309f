"""Train R2PG on the portfolio, and compare its returns with those of three fixed policies."""

import numpy as np

from sb3_risk import R2PG, compare, evaluate_risk
from sb3_risk_envs import Portfolio


def main(total_timesteps=None):
    model = R2PG("MlpPolicy", "Portfolio-v0").learn(total_timesteps, progress_bar=True)

    market = Portfolio()
    policies = {
        "R2PG": model,
        "always invest": market.always_invest,
        "invest when the rate is high": market.invest_when_high,
        "coin flip": lambda observations: np.random.randint(2, size=len(observations)),
    }
    reports = {name: evaluate_risk(policy, "Portfolio-v0", 50_000, batched=True) for name, policy in policies.items()}
    print(f"{'':30}{'mean':>8}{'std':>8}{'mean - variance':>18}")
    for name, report in reports.items():
        print(f"{name:30}{report.returns.mean():8.2f}{report.returns.std():8.2f}{report.score(model.risk):18.2f}")
    compare(reports).plot().figure.savefig("returns.png", dpi=120)
    print("The histogram is in returns.png")
    return reports["R2PG"]


if __name__ == "__main__":
    main()
