# Tuned on runs of 1M steps with seed 100; docs/learning.md has the results on others. IPPO takes the same settings.

simple_spread:
  steps: 10_000_000
  num_envs: 128
  rollout_length: 25
  num_epochs: 2
  num_minibatches: 8
  learning_rate: {type: linear, start: 4.0e-3}
  gamma: 0.85
  normalize_observations: unclipped
  normalize_rewards: true
