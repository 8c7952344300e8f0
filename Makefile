PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The accuracy benchmark's data: see benchmarks/README.md.
BENCH_OPTIONS ?=
# For test-oldest; TESTS narrows it to some of pytest's arguments.
OLDEST_PYTHON ?= python3.10
OLDEST_VENV ?= .venv-oldest
TESTS ?=
OLDEST_INSTALL := $(OLDEST_VENV)/bin/uv pip install --quiet --python $(OLDEST_VENV)

.PHONY: install demo test test-slow test-integrations test-benchmarks test-gpu test-oldest lint zoo zoo-further bench bench-gpu

install: $(VENV)/.dev

$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

demo: $(VENV)/.dev
	$(BIN)/python recipes/demo.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

test-slow: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 -m slow

test-integrations: $(VENV)/.integrations
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rs -m integrations

test-benchmarks: $(VENV)/.bench
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -m "slow or not slow" benchmarks/tests

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -q -rs -m gpu

# The dependencies at their floors, which pip cannot choose and uv can; then the tests' tools, which move none of those.
$(OLDEST_VENV)/.installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet uv
	$(OLDEST_INSTALL) --upgrade --resolution lowest-direct --editable ".[onnx,timm]" "lightning>=2.6"
	$(OLDEST_INSTALL) build pytest pytest-xdist scikit-learn
	touch $@

test-oldest: $(OLDEST_VENV)/.installed
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/python -m pytest -q -n 2 --dist worksteal $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

zoo: $(VENV)/.bench
	$(BIN)/python -m benchmarks.zoo zoo
	$(BIN)/python -m benchmarks.zoo transformers
	$(BIN)/python -m benchmarks.zoo sequences

zoo-further: $(VENV)/.bench
	$(BIN)/python -m benchmarks.zoo fisher
	$(BIN)/python -m benchmarks.zoo further
	$(BIN)/python -m benchmarks.zoo.depth

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.accuracy $(BENCH_OPTIONS)

bench-gpu: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed --device cuda
