"""RL Baselines3 Zoo as the command line for these algorithms: `python -m sb3_risk.zoo train|enjoy ...`."""
