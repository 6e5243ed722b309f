default: &default
  policy: MlpPolicy
  n_timesteps: 1000000
  risk_aversion: 1.0

Portfolio-v0: &batched
  <<: *default
  n_timesteps: 6000000
  n_envs: 64

AmericanOption-v0: *batched
