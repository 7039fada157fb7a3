"""The `torch` target: a module that acts as `Policy.act` does."""
