"""Change one line of a PPO script, and optimise the worst quarter of outcomes in place of the average."""

from sb3_risk import RiskPPO, evaluate_risk
from sb3_risk.measures import CVaR


def main(total_timesteps=None):
    # was: model = PPO("MlpPolicy", "AmericanOption-v0", seed=0)
    model = RiskPPO("MlpPolicy", "AmericanOption-v0", risk=CVaR(0.25), seed=0)
    model.learn(total_timesteps, progress_bar=True)
    model.save("cvar_agent")

    report = evaluate_risk(RiskPPO.load("cvar_agent"), "AmericanOption-v0", seed=0)
    print(report.summary(alpha=0.25))
    return report


if __name__ == "__main__":
    main()
