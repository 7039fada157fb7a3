"""Settings as people write them in files and flags, and the agents and policies that they name."""
