default:
  policy: MlpPolicy
  n_timesteps: 200000
  risk_aversion: 1.0
