name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # The last one becomes python3. The tests of the newest JAX use the first.
          python-version: |
            3.13
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for two installations of PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
