"""How the trainer computes: devices, sharding, compiler options, caches, and each device's form of an operation."""
