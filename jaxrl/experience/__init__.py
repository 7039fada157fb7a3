"""Experience: the rollout, the sources that collect it, and replay."""
