default:
  policy: MlpPolicy
  n_timesteps: 200000
