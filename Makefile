# Each target makes the environment that it needs. PYTHON=python3.12 chooses the interpreter.
PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# The oldest JAX that pyproject.toml allows, and one that crashes on empty arrays in shard_map.
OTHER_JAX_VERSIONS := 0.10.0 0.11.2
# One release of rsl_rl for each layout of its checkpoints.
RSL_RL_VERSIONS := 2.2.4 2.3.3 3.1.2 4.0.1 6.1.0
PYTEST := -m pytest -q -n 2 --dist loadfile
# The tests use little of their large packages, so those are compiled as they are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-heavy test-newest test-jax-versions test-traced lint format docs benchmark benchmark-gpu gpu-counts

demo: .venv/installed
	rm -rf build/demo
	$(BIN)/jaxrl train CartPole-v1 --steps 200000 --out build/demo/run --export build/demo/policy.pt
	$(BIN)/python examples/score.py build/demo/policy.pt CartPole-v1

test: .venv/installed-for-tests
	$(BIN)/python $(PYTEST) -m "not heavy"

test-heavy: .venv/installed-for-heavy-tests .venv/mlagents-envs/installed
	$(BIN)/python $(PYTEST) -m heavy

# The core tests on the newest Python and JAX, without PyTorch. NNX is left out, since it can lag behind a new JAX.
test-newest:
	$(NEWEST_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --no-compile --upgrade --editable . jax pytest pytest-timeout pytest-xdist hypothesis scipy
	.venv-newest/bin/python $(PYTEST) -m "not heavy" tests/core $(patsubst %,tests/training/test_%.py,train sweep devices formats)
	.venv-newest/bin/python -m pytest -q tests/training/test_jax_versions.py

test-jax-versions: $(OTHER_JAX_VERSIONS:%=test-jax-%)

# The command on two devices with one release of JAX, as in `make test-jax-0.11.2`.
test-jax-%:
	$(NEWEST_PYTHON) -m venv .venv-jax-$*
	.venv-jax-$*/bin/python -m pip install --quiet --no-compile --editable . jax==$* pytest pytest-timeout
	.venv-jax-$*/bin/python -m pytest -q tests/training/test_jax_versions.py

# The files of export.Function. The oldest and the newest JAX only trace, and the environment with PyTorch does the rest.
test-traced: .venv/installed-for-tests .venv-newest/traced.pickle .venv-jax-$(firstword $(OTHER_JAX_VERSIONS))/traced.pickle
	JAXRL_TRACED="$(filter %.pickle,$^)" $(BIN)/python -m pytest -q -n 2 tests/export/test_functions.py -k another_release

.venv-newest/traced.pickle: LEFT_OUT := nnx
.venv-%/traced.pickle: test-%
	$(@D)/bin/python -m pip install --quiet --no-compile --no-deps brax equinox jaxtyping wadler-lindig
	XLA_FLAGS=--xla_backend_optimization_level=0 $(@D)/bin/python -m tests.support.traced_networks $@ $(LEFT_OUT)

lint: .venv/installed-for-tests
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-for-tests
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The manual as a site in build/site. A broken link or anchor fails the build.
docs: .venv-docs/installed
	.venv-docs/bin/mkdocs build --strict

benchmark: .venv/installed-for-heavy-tests
	$(BIN)/python -m benchmarks.speed $(ARGS)

# For a machine with an NVIDIA card. ARGS=--rehearse tries it on the CPU.
benchmark-gpu: .venv-gpu/installed
	.venv-gpu/bin/python -m benchmarks.gpu $(ARGS)

# Compiles for an H100 on any Linux machine. It takes 1.7 GB.
gpu-counts:
	$(NEWEST_PYTHON) -m venv .venv-gpu-counts
	.venv-gpu-counts/bin/python -m pip install --quiet --editable . jax==0.11.2 jax-cuda13-plugin==0.11.2 nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-runtime
	.venv-gpu-counts/bin/python -m benchmarks.gpu_counts $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) --editable ".[export]"
	touch $@

# In one command, so that PyTorch and JAX agree on NVIDIA's libraries.
.venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python -m pip install --quiet torch==2.13.0 --editable ".[cuda,export]"
	touch $@

.venv-docs/installed:
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --no-compile "mkdocs>=1.6,<2"
	touch $@

.venv/rsl-rl-lib/%: | .venv/installed
	$(PIP) --no-compile --no-deps --ignore-requires-python --target $@ rsl-rl-lib==$*

# ML-Agents' own end of the connection to Unity, with its own pins. They allow no Python after 3.10.12.
.venv/mlagents-envs/installed: | .venv/installed
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=3.10.12 pip
	$(@D)/bin/python -m pip install --quiet --no-compile mlagents-envs==1.1.0
	touch $@

.venv/installed-for-tests: .venv/installed tests/originals.txt $(RSL_RL_VERSIONS:%=.venv/rsl-rl-lib/%)
	$(PIP) --no-compile --editable ".[export,plot,tensorboard,video,pettingzoo,unity,dev]"
	$(PIP) --no-compile --no-deps --ignore-requires-python --requirement tests/originals.txt
	touch $@

.venv/installed-for-heavy-tests: .venv/installed-for-tests
	$(PIP) --no-compile --no-warn-conflicts --editable ".[playground]" "gymnasium[mujoco]" ipykernel nbclient
	touch $@
