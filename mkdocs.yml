site_name: jaxrl
site_dir: build/site
exclude_docs: |
  *.py
  *.pyc

theme:
  name: mkdocs
  navigation_depth: 3

markdown_extensions:
  - toc: {toc_depth: 3}

# Under --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Guides:
      - Your first agent: index.md
      - own-env.md
      - own-network.md
      - own-algorithm.md
      - tune.md
      - gpu.md
      - ship.md
      - robots.md
      - stable-baselines3.md
      - unity.md
  - Algorithms:
      - support.md
      - ppo.md
      - sac-and-td3.md
      - mappo.md
      - maddpg.md
      - addons.md
      - demonstrations.md
  - Envs and networks:
      - envs.md
      - reading-envs.md
      - jax-envs.md
      - networks.md
  - Training:
      - runs.md
      - cli.md
      - api.md
  - Files:
      - export.md
      - export-functions.md
      - mlagents-files.md
      - export-targets.md
  - Evidence:
      - learning.md
      - benchmarks.md
      - originals.md
      - differences.md
  - The project:
      - upgrading.md
      - architecture.md
