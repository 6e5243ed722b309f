default: &default
  policy: MlpPolicy
  n_timesteps: 1000000
  risk: "MeanVariance(1.0)"

Portfolio-v0: &batched
  <<: *default
  n_timesteps: 6000000
  n_envs: 64

AmericanOption-v0: *batched

Hedging-v0:
  <<: *batched
  n_timesteps: 20000000
  risk: "CVaR(0.05)"

RiskyLunarLander-v0:
  <<: *default
  n_timesteps: 3000000
  risk: "MeanGini(1.0)"
