"""Training against a live Unity game, in place of `mlagents-learn`."""
