# Every target does its own set-up. Pass overrides as in: make train ARGS="train.steps=50"
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: train test test-slow test-cluster test-gpu soak lint wheel-check bench bench-gpu sweep docs

train: .venv/.runtime
	$(BIN)/python train.py +experiment=demo $(ARGS)

test: .venv/.dev
	$(PYTEST) -n 2 $(ARGS)

# Tests that download a model, compile, or need gigabytes of memory.
test-slow: .venv/.dev
	$(PYTEST) -n 2 -m slow $(ARGS)

# Starts a private two-node Slurm, and installs it from Debian's packages if need be. Needs root.
test-cluster: .venv/.dev
	$(PYTEST) -m cluster -rs $(ARGS)

test-gpu: .venv/.dev
	$(PYTEST) -m gpu -rs $(ARGS)

soak: .venv/.dev
	$(BIN)/python tests/soak.py --kills 100 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the wheel, and then the git URL, in a fresh environment, and trains outside the checkout.
wheel-check:
	PYTHON=$(PYTHON) bash tests/wheel-check

bench: .venv/.dev
	$(BIN)/python -m bench $(ARGS)

bench-gpu: .venv/.dev
	$(BIN)/python -m bench.throughput --gpu $(ARGS)

sweep: .venv/.dev
	$(BIN)/python -m bench.sweep $(ARGS)

# Rewrites the table of keys at the end of the page.
docs: .venv/.runtime
	sed -i.old '/^| Key | Default | Kind/,$$d' docs/configuration.md && rm docs/configuration.md.old
	$(BIN)/python -c 'from codsworth.config.reference import markdown_table as t; print(t(), end="")' >>docs/configuration.md

.venv/.runtime: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt -e .
	touch $@

.venv/.dev: requirements-dev.txt .venv/.runtime
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@
