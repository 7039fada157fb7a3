# Tuned with jaxrl.sweep on seeds from 100 on; docs/learning.md has the results on others.

Miscoordination:
  steps: 10_000
  rollout_length: 5
  buffer_size: 10_000
  batch_size: 64
  update_period: 20
  learning_rate: 3.0e-3
  network: {hidden: [32, 32]}
  independent: true
  imitation_weight: 10.0  # The imitation reward lies within ±6.9, and must outweigh a payoff of −30.
  expert_batch_size: 32
  discriminator_learning_rate: 3.0e-3
