default:
  policy: MlpPolicy
  n_timesteps: 50000
