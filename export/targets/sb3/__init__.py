"""Stable-Baselines3 and sb3-contrib: their zips, their `VecNormalize` files and their policies."""
