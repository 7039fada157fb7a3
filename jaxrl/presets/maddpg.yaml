# Tuned with jaxrl.sweep on seeds from 100 on; docs/learning.md has the results on others.

simple_spread:
  steps: 1_500_000
  learning_rate: 3.0e-3
  gamma: 0.85

simple_speaker_listener:
  steps: 600_000
  batch_size: 128
  update_period: 50
  network: {batch_norm: true}  # Without it, the speaker often settles on two messages for three goals.
  learning_rate: {type: linear, start: 3.0e-3}
  gamma: 0.85

Pendulum-v1:
  steps: 60_000
  num_envs: 8
  batch_size: 128
  update_period: 4
  learning_rate: 1.0e-3
  gamma: 0.98
  noise_scale: 0.5

# The settings of gasil.yaml, less those of imitation, so that the two compare.
Miscoordination:
  steps: 10_000
  rollout_length: 5
  buffer_size: 10_000
  batch_size: 64
  update_period: 20
  learning_rate: 3.0e-3
  network: {hidden: [32, 32]}
