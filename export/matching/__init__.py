"""A user's own PyTorch actor as a `Policy`: its layers are found by running it, and matched to a `Network`."""
