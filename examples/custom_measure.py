"""Write the measure's value, and the library differentiates it."""

from dataclasses import dataclass

from sb3_risk import RiskPPO, evaluate_risk
from sb3_risk.measures import RiskMeasure


@dataclass(frozen=True)
class MeanShortfall(RiskMeasure):
    """The mean, less a penalty on the expected shortfall below a target."""

    target: float
    penalty: float

    def evaluate(self, returns, weights):
        return weights @ returns - self.penalty * (weights @ (self.target - returns).relu())


def main(total_timesteps=None):
    risk = MeanShortfall(target=0.25, penalty=5)
    model = RiskPPO("MlpPolicy", "AmericanOption-v0", risk=risk, seed=0).learn(total_timesteps, progress_bar=True)

    report = evaluate_risk(model, "AmericanOption-v0", seed=0)
    print(f"{risk}: {report.score(risk):.4f}")
    return report


if __name__ == "__main__":
    main()
