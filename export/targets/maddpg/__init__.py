"""maddpg-pytorch, and its variant with shared policies and GASIL, which has the same save file."""
