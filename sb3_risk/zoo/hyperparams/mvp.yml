default: &default
  policy: MlpPolicy
  n_timesteps: 1000000

Portfolio-v0: &batched
  <<: *default
  n_timesteps: 5000000
  n_envs: 64
sb3_risk/Portfolio-v0: *batched
AmericanOption-v0: *batched
sb3_risk/AmericanOption-v0: *batched
