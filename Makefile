# Each target makes the virtual environment and installs what it needs there.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= build/lowest
PYTEST := pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# Few of the installed modules are ever imported. Python compiles those, and keeps them for the next process.
INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lowest lint bench gpu

demo: $(VENV)/has-schuss
	$(BIN)/schuss train examples/penguins.csv --target species --out model.safetensors

# With a worker on each core, the threads of NumPy and PyTorch would only wait for each other.
test lowest: export OPENBLAS_NUM_THREADS := 1
test lowest: export MKL_NUM_THREADS := 1

test: $(VENV)/has-torch $(VENV)/has-extra-test
	$(BIN)/$(PYTEST)

# The tests again, with the lowest version of each dependency that pyproject.toml admits. Use the lowest Python.
lowest:
	$(MAKE) VENV=$(LOWEST) $(LOWEST)/has-torch $(LOWEST)/has-floors
	$(LOWEST)/bin/$(PYTEST)

lint: $(VENV)/has-extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-torch $(VENV)/has-extra-bench
	$(BIN)/python benchmarks/measure.py

# This one installs nothing, so that it runs on a machine with a GPU and no network.
gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: export SCHUSS_CACHE_DIR := $(CURDIR)/build/cache
gpu:
	$(PYTHON) -m pytest --numprocesses 8 tests/cuda tests/distributed/test_fit_on_ranks.py
	$(PYTHON) benchmarks/gpu.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-schuss: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable .
	touch $@

$(VENV)/has-extra-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet --editable ".[$*]"
	touch $@

$(VENV)/has-floors: pyproject.toml | $(BIN)/pip
	$(INSTALL) --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --resolution lowest-direct --upgrade --editable ".[test]"
	touch $@

# The oracle of the tests, and a peer in the benchmarks.
$(VENV)/has-torch: | $(BIN)/pip
	$(INSTALL) torch==2.13.0
	touch $@
