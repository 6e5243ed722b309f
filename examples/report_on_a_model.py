"""How risky is a model that you already have?"""

from stable_baselines3 import PPO

from sb3_risk import evaluate_risk


def main(total_timesteps=20_000):
    model = PPO("MlpPolicy", "Portfolio-v0", seed=0).learn(total_timesteps)

    report = evaluate_risk(model, "Portfolio-v0", n_episodes=20_000, seed=0)
    print(report.summary())
    report.plot().figure.savefig("ppo_returns.png")
    return report


if __name__ == "__main__":
    main()
