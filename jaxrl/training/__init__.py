"""Around the jitted step: the loop, sweeps, devices, checkpoints, metrics and evaluation."""

from jaxrl import addons, ppo  # noqa: F401  Importing registers the algorithms and parts that a stored run can name.
