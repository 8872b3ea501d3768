# Every target does its own set-up. Pass overrides as in: make train ARGS="train.steps=50"
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
FOR_EVERY_PACKAGE := tools/test_export.py config/test_compose.py data/test_sources.py \
  data/test_hub.py::test_streaming_does_not_ask_the_api_about_each_file \
  model/test_pretrained.py::test_a_model_trains_on_its_authors_loss_and_is_saved_under_their_names \
  report/test_reports.py::test_a_sweep_becomes_tables_and_a_plot \
  report/test_reports.py::test_tensorboard_has_each_step_once_after_a_kill \
  report/test_reports.py::test_wandb_gets_one_run_with_every_step \
  bucket/test_s3.py::test_a_large_file_goes_up_in_parts \
  cluster/test_submit.py::test_any_sbatch_flag_is_passed_on_and_wins \
  test_cli.py::test_a_terminal_gets_a_bar_and_a_log_gets_lines

.PHONY: train test test-slow test-llama test-s3 test-cluster test-gpu soak soak-s3 lint wheel-check bench bench-gpu gpu-check oldest-torch-check test-lowest sweep docs

train: .venv/.runtime
	$(BIN)/python train.py +experiment=demo $(ARGS)

test: .venv/.dev
	$(PYTEST) -n 2 --dist worksteal $(ARGS)

# Tests that download a model, compile, start many programs, or wait for timeouts.
test-slow: .venv/.dev
	$(PYTEST) -n 2 --dist worksteal -m slow $(ARGS)

# Runs exported models in the real llama.cpp, which micromamba installs from conda-forge.
test-llama: .venv/.dev .venv-llama/.ready
	PATH="$$PATH:$(CURDIR)/.venv-llama/bin" $(PYTEST) -n 2 -m llama $(ARGS)

# Trains into a real S3 server on loopback: SeaweedFS, which micromamba installs from conda-forge.
test-s3: .venv/.dev .venv-s3/.ready
	$(PYTEST) -n 2 -m s3 $(ARGS)

# Starts a private two-node Slurm, and installs it from Debian's packages if need be. Needs root.
test-cluster: .venv/.dev
	$(PYTEST) -m cluster -rs $(ARGS)

test-gpu: .venv/.dev
	$(PYTEST) -m gpu -rs $(ARGS)

soak: .venv/.dev
	$(BIN)/python tests/soak.py --kills 100 $(ARGS)

soak-s3: .venv/.dev .venv-s3/.ready
	$(BIN)/python tests/soak.py --s3 --kills 30 $(ARGS)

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

# Tests, trains and benchmarks on this machine's GPUs. It uses PYTHON as it is, and installs nothing.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(ARGS)

bench-gpu: .venv/.dev
	$(BIN)/python -m bench.gpu_check --minutes 60 $(ARGS)

# Tests start many processes, and two of the environments are installed without bytecode. Let them keep what they compile.
test test-slow test-llama test-s3 test-cluster oldest-torch-check test-lowest: export PYTHONDONTWRITEBYTECODE :=

# The same check on the CPU, in an environment like a bare GPU image with the oldest torch that we support.
oldest-torch-check: .venv-oldest/.ready
	$(MAKE) gpu-check PYTHON=.venv-oldest/bin/python ARGS="--cpu --minutes 15 $(ARGS)"

# Tests that between them use every package, on the lowest version of each that pyproject.toml allows. For Python 3.11.
test-lowest: .venv-oldest/.ready .venv-lowest/.ready .venv-s3/.ready
	PYTHONPATH=$(CURDIR):$(CURDIR)/.venv-lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-oldest/bin/python -m pytest -m "not llama" \
	  $(addprefix tests/,$(FOR_EVERY_PACKAGE)) $(ARGS)

sweep: .venv/.dev
	$(BIN)/python -m bench.sweep $(ARGS)

# Rewrites the table of keys at the end of the page.
docs: .venv/.runtime
	$(BIN)/python tests/config/key_list.py

.venv/.runtime: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt -e .
	touch $@

.venv/.dev: requirements-dev.txt .venv/.runtime
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@

.venv-oldest/.ready: requirements.txt requirements-dev.txt
	test -x .venv-oldest/bin/python || $(PYTHON) -m venv .venv-oldest
	cat requirements*.txt | grep == | grep -v ^torch== >.venv-oldest/pins.txt
	.venv-oldest/bin/python -m pip install --quiet --no-compile --constraint .venv-oldest/pins.txt \
	  torch==2.11.0 transformers psutil hydra-core loguru pydantic pytest cloudpickle accelerate torchao
	touch $@

# These are laid over that environment and not put in it, so that it stays as bare as a GPU image.
.venv-lowest/.ready: pyproject.toml | .venv/.runtime
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $(@D) $$($(BIN)/python tests/lowest.py)
	touch $@

.venv-llama/.ready:
	@command -v micromamba >/dev/null || { echo "error: Install micromamba, which fetches llama.cpp." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

.venv-s3/.ready:
	@command -v micromamba >/dev/null || { echo "error: Install micromamba, which fetches SeaweedFS." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --override-channels --channel conda-forge seaweedfs=4.18
	touch $@
