"""Around the jitted step: the loop, sweeps, devices, checkpoints, metrics and evaluation."""

from jaxrl import addons, maddpg, ppo  # Importing registers what a stored run can name.
