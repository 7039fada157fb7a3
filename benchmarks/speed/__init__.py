"""The speed benchmark. Modules that run in a peer's environment import nothing of jaxrl."""
