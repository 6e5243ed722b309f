"""The best mean whose standard deviation is at most 0.1. There is no λ to choose."""

from sb3_risk import Limit, RiskPPO, evaluate_risk
from sb3_risk.measures import Std


def main(total_timesteps=None):
    model = RiskPPO("MlpPolicy", "AmericanOption-v0", limits=[Limit(Std(), at_most=0.1)], seed=0)
    model.learn(total_timesteps, progress_bar=True)

    report = evaluate_risk(model, "AmericanOption-v0", n_episodes=100_000, seed=0)
    print(report.summary())
    return report


if __name__ == "__main__":
    main()
