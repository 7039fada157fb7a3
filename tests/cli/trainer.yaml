# Two behaviours over common defaults, as a Unity project has them.
default_settings:
  trainer_type: ppo
  hyperparameters:
    batch_size: 128
    buffer_size: 2048
    learning_rate: 0.0003
    learning_rate_schedule: linear
  network_settings:
    normalize: true
    hidden_units: 32
    num_layers: 2
  max_steps: 500000
  summary_freq: 10000
behaviors:
  Walker:
    hyperparameters:
      beta: 0.001
      epsilon: 0.25
      lambd: 0.9
      num_epoch: 5
      epsilon_schedule: constant
    network_settings:
      vis_encode_type: simple
      memory:
        sequence_length: 16
        memory_size: 8
    reward_signals:
      extrinsic:
        gamma: 0.995
        strength: 2.0
      curiosity:
        gamma: 0.9
        strength: 0.02
        learning_rate: 0.001
        network_settings:
          hidden_units: 16
    time_horizon: 128
    keep_checkpoints: 5
  Crawler:
    max_steps: 20000
engine_settings:
  time_scale: 20
