# Tuned on seeds from 100 on; docs/mappo.md has the results on others. IPPO takes the same settings.

simple_spread:
  steps: 10_000_000
  num_envs: 128
  rollout_length: 25
  learning_rate: {type: linear, start: 2.0e-3}
  gamma: 0.95
  normalize_observations: unclipped
  normalize_rewards: true
