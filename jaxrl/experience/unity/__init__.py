"""Experience from a live Unity game, whose agents decide at their own ticks, and appear and vanish."""
