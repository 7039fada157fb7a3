"""Around the jitted step: the loop, sweeps, devices, checkpoints, metrics and evaluation."""
