# For an env that has no preset of its own. docs/learning.md says how these were chosen, and has their results.
# They keep the default steps and a constant learning rate, so a run can be taken further. They leave num_envs alone, since
# an env may allow only so many instances: rollout_length is for the default 4, and shrinks as num_envs grows.
# The normaliser does not clip, so that the run can be exported for any target.

ppo:
  discrete actions:
    steps: 1_000_000
    rollout_length: 256
    num_minibatches: 8
    learning_rate: 3.0e-4
    normalize_observations: unclipped
    normalize_rewards: true

  continuous control:
    steps: 1_000_000
    rollout_length: 512
    num_minibatches: 16
    num_epochs: 10
    learning_rate: 3.0e-4
    entropy_coefficient: 0.0
    normalize_observations: unclipped
    normalize_rewards: true

  pixels:
    steps: 1_000_000
    num_minibatches: 8
    learning_rate: 5.0e-4
    normalize_observations: unclipped  # Of any vectors beside the images.
    normalize_rewards: true
    network: {hidden: [256], activation: relu}

# The defaults of SAC and TD3 suit vectors. A gradient step on images takes long, so there are fewer and smaller ones.
sac: &off-policy
  discrete actions:
    steps: 1_000_000

  continuous control:
    steps: 1_000_000

  pixels:
    steps: 1_000_000
    batch_size: 64
    update_period: 4
    learning_rate: 3.0e-4

td3: *off-policy
