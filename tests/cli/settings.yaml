# Every kind of value that a settings file holds.
algorithm: ppo
env:
  id: Pendulum-v1
  gravity: 9.5
steps: 500000
seed: 3
num_envs: 8
rollout_length: 1024
learning_rate:
  type: linear
  start: 0.0003
gamma: 0.9
normalize_observations: true
target_kl: null
network:
  hidden: [32, 16]
  activation: relu
addons:
  curiosity:
    type: icm
    strength: 0.02
