"""The PPO agent of MushroomRL 1.10, and its Gaussian and Boltzmann policies."""
