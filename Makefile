PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The accuracy benchmark's data: see docs/accuracy.md.
BENCH_OPTIONS ?=

.PHONY: install demo test test-slow test-integrations test-gpu lint zoo zoo-further bench bench-gpu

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

test-gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -q -rs -m gpu

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

zoo: $(VENV)/.dev
	$(BIN)/python -m benchmarks.zoo zoo

zoo-further: $(VENV)/.bench
	$(BIN)/python -m benchmarks.zoo fisher
	$(BIN)/python -m benchmarks.zoo further
	$(BIN)/python -m benchmarks.zoo.depth

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.accuracy $(BENCH_OPTIONS)

bench-gpu: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed --device cuda
