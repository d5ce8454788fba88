PYTHON ?= python3
DEVICE ?= cpu
SUITE ?= headline

.PHONY: demo test test-all test-floors lint bench

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/python -m pytest -q --numprocesses=logical --maxprocesses=4 $(TEST_OPTIONS)

test-all:
	$(MAKE) test TEST_OPTIONS="--all-gpu-tests $(TEST_OPTIONS)"

# Old libraries use what their own dependencies now deprecate, and old scikit-learn wants SciPy's flag.
# The commands need the peers.
test-floors: .venv-floors/installed
	OMP_NUM_THREADS=1 SCIPY_ARRAY_API=1 .venv-floors/bin/python -m pytest -q --numprocesses=logical \
		--maxprocesses=4 -W ignore::DeprecationWarning -m "not network" \
		--ignore=tests/backends/cuda --ignore=tests/benchmarks

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/installed
	.venv/bin/python -m benchmarks --device $(DEVICE) --suite $(SUITE) --skip-tests

# Each "name>=version" in pyproject.toml becomes name==version.
.venv-floors/floors.txt: pyproject.toml
	mkdir -p $(@D)
	sed -nE 's/.*"([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+)".*/\1==\3/p' $< > $@

.venv-floors/installed: .venv-floors/floors.txt
.venv-floors/installed: CONSTRAINTS = --constraint .venv-floors/floors.txt
.venv-floors/installed: EXTRA = test
.venv-demo/installed: EXTRA = demo
.venv/installed: EXTRA = dev
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet $(CONSTRAINTS) --editable ".[$(EXTRA)]"
	touch $@
