# docs/learning.md says how these were chosen, and has their results.
# num_minibatches divides both num_envs and rollout_length, so either of them can be set to anything.

CartPole-v1:
  <<: &normalized
    learning_rate: {type: linear, start: 1.0e-3}
    entropy_coefficient: 0.0
    normalize_observations: true
    normalize_rewards: true
  steps: 100_000
  num_envs: 16
  rollout_length: 32
  num_minibatches: 4
  num_epochs: 6

Acrobot-v1:
  <<: *normalized
  steps: 500_000
  num_envs: 16
  rollout_length: 128
  num_minibatches: 16
  learning_rate: {type: linear, start: 3.0e-3}
  gae_lambda: 0.94

MountainCar-v0:
  <<: *normalized
  steps: 1_000_000
  num_envs: 16
  rollout_length: 32
  num_minibatches: 4
  gae_lambda: 0.98

MountainCarContinuous-v0:
  <<: *normalized
  steps: 500_000
  num_envs: 16
  rollout_length: 256
  num_minibatches: 16
  gamma: 0.999
  gae_lambda: 0.98

Pendulum-v1:
  <<: *normalized
  steps: 300_000
  num_envs: 32
  rollout_length: 64
  num_minibatches: 16
  num_epochs: 6
  gamma: 0.98
  network: {action_range: 1.0}

LunarLander-v3:
  <<: *normalized
  steps: 1_000_000
  num_envs: 16
  rollout_length: 256
  num_minibatches: 16
  num_epochs: 6
  gamma: 0.999
  gae_lambda: 0.98
  entropy_coefficient: 0.01

HalfCheetah-v5:
  <<: &mujoco
    <<: *normalized
    steps: 1_000_000
    num_envs: 16
    rollout_length: 128
    num_minibatches: 16
    num_epochs: 10
    learning_rate: {type: linear, start: 4.0e-4}
    network: {initial_log_std: -1.0}
  learning_rate: {type: linear, start: 5.0e-4}
  gamma: 0.98
  gae_lambda: 0.92

Hopper-v5:
  <<: *mujoco
  network: {initial_log_std: -0.5}  # With less noise and a gamma of 0.995 it can settle for standing still.

Walker2d-v5:
  <<: *mujoco

gymnax:Breakout-MinAtar:
  steps: 10_000_000
  num_envs: 64
  rollout_length: 128
  num_minibatches: 16
  num_epochs: 2
  learning_rate: {type: linear, start: 4.0e-3}
  network: {activation: relu, encoder: fully_connected}

playground:CartpoleBalance:
  <<: *normalized
  steps: 500_000
  num_envs: 64
  rollout_length: 32
  num_minibatches: 8
  network: {initial_log_std: -0.5}
