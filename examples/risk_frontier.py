"""What does each step down in risk cost in mean? Stop this script and run it again, and it resumes."""

from sb3_risk import frontier
from sb3_risk.measures import MeanVariance


def main(total_timesteps=2_000_000, n_jobs=-1):
    levels = [MeanVariance(aversion) for aversion in (0.0, 0.1, 0.3, 1.0)]
    result = frontier(
        "Portfolio-v0", levels, seeds=2, total_timesteps=total_timesteps, directory="runs/frontier", n_jobs=n_jobs
    )
    print(result.table)
    result.plot().figure.savefig("frontier.png")
    return result


if __name__ == "__main__":
    main()
