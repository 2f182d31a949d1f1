PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INPUTS := pyproject.toml constraints.txt

.PHONY: serve setup test test-fast test-gpu test-long test-ray test-terraform lint benchmark survey hosting multi_model overload precision profiling releases scaling soak telemetry transform

# `serve run serve_config.yaml` serves the same, but Ctrl-C then cuts off the requests in flight.
serve: .venv/.serve
	PATH="$(CURDIR)/$(BIN):$$PATH" exec rehost serve serve_config.yaml

setup: .venv/.setup

# Side by side, since the tests with Ray often wait. They are left half of the cores.
test: .venv/.setup
	PYTEST_XDIST_AUTO_NUM_WORKERS=$$((($$(nproc) + 1) / 2)) \
		$(MAKE) --jobs 2 --keep-going --output-sync test-fast test-ray

test-ray: .venv/.setup
	MAKEFLAGS= $(BIN)/pytest -m "ray and not long"

test-long: .venv/.setup
	MAKEFLAGS= .ci/offline $(BIN)/pytest -m long

# One worker's idle math threads would spin on the other's core.
test-fast: .venv/.setup
	GOMP_SPINCOUNT=0 $(BIN)/pytest -m "not ray" --numprocesses auto --maxprocesses 4 --dist loadfile

test-gpu: .venv/.setup
	$(BIN)/pytest tests/gpu tests/handlers/acceleration/gpu

test-terraform: .venv/.setup .venv/.terraform
	MAKEFLAGS= .ci/offline $(BIN)/pytest tests/clients/terraform

lint: .venv/.setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

benchmark: .venv/.setup
	$(BIN)/python -m benchmarks $(ARGS)

survey: .venv/.setup
	PYTHONPATH=tests HF_HUB_OFFLINE=1 .ci/offline $(BIN)/python -m benchmarks.$@ $(ARGS)

hosting multi_model overload precision profiling releases scaling soak telemetry transform: .venv/.setup
	.ci/offline $(BIN)/python -m benchmarks.$@ $(ARGS)

# Each stamp records a finished install, after which its targets need no network.
.venv/.serve: $(INPUTS)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.setup: .venv/.serve tests/setup.py tests/support/releases.py tests/support/mlflow_models.py
	$(PIP) --editable ".[test,lint,benchmark]"
	$(PIP) --no-deps mxnet==1.9.1
	$(BIN)/python tests/setup.py
	touch $@

.venv/.terraform: | .venv/.setup
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/test-assets/terraform \
		--override-channels --channel conda-forge terraform=1.15.5 terraform-provider-aws=6.46.0
	touch $@
