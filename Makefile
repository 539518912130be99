PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv/lowest
# The revision that the benchmarks compare with. This one is release 0.2.0.
BASELINE ?= 6326d60
EXTRAS := cluster,gym,implicit,tune
# Only the slow tests need these, so that `make test` installs no PyTorch.
SLOW_EXTRAS := $(EXTRAS),cornac,lenskit
PYTEST_FLAGS := -q -n auto --dist loadgroup --maxprocesses 4
# Without bytecode, each command that a test or a benchmark starts compiles the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-lowest lint benchmark

demo: .venv/ready
	$(BIN)/recmarket compare yamashita2009 random popular user-cf item-cf item-cf+user-cf@30 \
		--out studies/demo

test: export HYPOTHESIS_PROFILE ?= quick
test: .venv/ready
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not slow"

# This repeats the property-based tests, with four times as many examples.
test-slow: .venv/ready-slow
	$(BIN)/pytest $(PYTEST_FLAGS) -m "slow or hypothesis"

# All the tests on the oldest release of each dependency that pyproject.toml allows.
test-lowest: .venv/ready
	$(BIN)/python -m pip install -q uv
	$(BIN)/uv venv -q --clear --seed --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --group torch --resolution lowest-direct \
		--python $(LOWEST) -o $(LOWEST)/versions.txt
	$(LOWEST)/bin/python -m pip install -q -c $(LOWEST)/versions.txt \
		-e ".[$(SLOW_EXTRAS)]" --group dev --group torch
	$(LOWEST)/bin/pytest $(PYTEST_FLAGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/ready
	$(BIN)/python -m pip install -q --group benchmarks
	$(BIN)/python -m venv --clear .venv/baseline
	git archive -o .venv/baseline/source.tar.gz --prefix source/ $(BASELINE)
	.venv/baseline/bin/python -m pip install -q .venv/baseline/source.tar.gz
	$(BIN)/python -m benchmarks

.venv/ready: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/python -m pip install -q -e ".[$(EXTRAS)]" --group dev
	touch $@

.venv/ready-slow: .venv/ready
	$(BIN)/python -m pip install -q -e ".[$(SLOW_EXTRAS)]" --group torch
	touch $@
