default:
  policy: MlpPolicy
  n_timesteps: 50000
  risk_aversion: 1.0
