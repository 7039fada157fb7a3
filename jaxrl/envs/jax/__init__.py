"""Envs that are pure JAX: batching, the built-in tasks, and adapters for other libraries."""
