default_settings: null
behaviors:
  A:
    summary_freq: 100
    checkpoint_interval: 500000
    keep_checkpoints: 5
    even_checkpoints: false
    trainer_type: ppo
    max_steps: 200
    time_horizon: 16
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 1.0
        network_settings:
          normalize: false
          hidden_units: 128
          num_layers: 2
          vis_encode_type: simple
          memory: null
    hyperparameters:
      batch_size: 16
      buffer_size: 64
      num_epoch: 3
      lambd: 0.95
      shared_critic: false
      learning_rate: 0.0003
      beta: 0.005
      epsilon: 0.2
      learning_rate_schedule: linear
      beta_schedule: linear
      epsilon_schedule: linear
    network_settings:
      normalize: true
      hidden_units: 8
      num_layers: 1
      vis_encode_type: simple
      memory: null
    init_path: null
    self_play: null
    behavioral_cloning: null
environment_parameters: null
env_settings:
  env_path: build
  env_args:
  - '--behavior={"name": "A", "obs": ["3"], "continuous": 1, "branches": [2], "agents":
    3, "masks": true, "episode": [3, 9]}'
  base_port: 5005
  num_envs: 1
  num_areas: 1
  timeout_wait: 60
  seed: 0
  max_lifetime_restarts: 10
  restarts_rate_limit_n: 1
  restarts_rate_limit_period_s: 60
engine_settings:
  width: 84
  height: 84
  quality_level: 5
  time_scale: 20.0
  target_frame_rate: -1
  capture_frame_rate: 60
  no_graphics: false
  no_graphics_monitor: false
checkpoint_settings:
  run_id: ppo
  initialize_from: null
  resume: false
  force: false
  inference: false
  results_dir: results
torch_settings:
  device: null
