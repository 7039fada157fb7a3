"""Around the jitted step: the loop, sweeps, devices, checkpoints, metrics and evaluation."""

from jaxrl import addons, maddpg, ppo, sac, td3  # Importing registers what a stored run can name.
