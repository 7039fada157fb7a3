"""The `rsl_rl` targets: the checkpoints of rsl_rl 2 to 6, and the TorchScript that it deploys."""
