# docs/learning.md says how this was chosen, and has its results.

Pendulum-v1:
  steps: 20_000
  buffer_size: 100_000
  network: {hidden: [64, 64]}
