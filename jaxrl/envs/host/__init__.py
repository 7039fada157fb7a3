"""Envs that run in Python: Gymnasium, PettingZoo, and worker processes."""
