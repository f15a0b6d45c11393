# Each target sets up what it needs, in a virtual environment of its own.
#   make demo                        trains a tiny model
#   make test                        runs the tests; ARGS="-m 'not slow'" passes options to pytest
#   make long                        runs the tests that make test has no time for
#   make sharded                     runs the tests under DeepSpeed, FSDP2 and tensor parallelism, on CPU ranks
#   make frameworks                  installs torchtitan and Megatron, whose tests are otherwise skipped
#   make gpu                         runs the CUDA tests and a training benchmark; ARGS=--tiny needs no GPU
#   make lint                        runs ruff and mypy
#   make demo TORCH=torch==2.13.0    chooses the build of torch

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Tests start many processes, each of which would otherwise compile torch's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test long sharded frameworks gpu lint FORCE
.NOTPARALLEL:

demo: $(VENV)/core.installed
	"$(BIN)/streampack" demo

test: $(VENV)/dev.installed $(VENV)/reference
	"$(BIN)/pytest" -n auto -m 'not sharded and not long' $(ARGS)

long: $(VENV)/dev.installed $(VENV)/reference
	"$(BIN)/pytest" -n auto -m long $(ARGS)

# Each of its modules starts two ranks of its own, so they run one after another.
sharded: $(VENV)/dev.installed
	"$(BIN)/pytest" -m sharded $(ARGS)

# They get a folder that only their tests see, since torchtitan's dependencies would downgrade others. Megatron has
# wheels only for Python 3.12 on Linux, but the part that the tests use runs on 3.11 too.
INSTALL_APART := "$(BIN)/python" -m pip install --quiet --no-compile --no-deps --target "$(VENV)/frameworks"
frameworks: $(VENV)/dev.installed
	rm -rf "$(VENV)/frameworks"
	$(INSTALL_APART) --requirement tests/integrations/torchtitan-requirements.txt
	$(INSTALL_APART) --python-version 3.12 --ignore-requires-python --only-binary :all: megatron-core==0.21.0

# A machine with a GPU often has its own build of torch and no network, so a Python that has all is used as it is.
GPU_NEEDS := deepspeed lightning numba peft pydantic pytest_timeout tensordict torch trl xdist
HAS_ALL := import importlib.util, sys; all(map(importlib.util.find_spec, sys.argv[1:])) and print(sys.executable)
READY_PYTHON := $(if $(filter gpu,$(MAKECMDGOALS)),$(shell $(PYTHON) -c '$(HAS_ALL)' $(GPU_NEEDS)))
GPU_PYTHON := $(or $(READY_PYTHON),$(BIN)/python)

# The benchmark runs even if a test fails.
gpu: $(if $(READY_PYTHON),,$(VENV)/dev.installed)
	"$(GPU_PYTHON)" -m pytest -n 4 --dist loadfile tests/cuda; \
	failed=$$?; "$(GPU_PYTHON)" -m benchmarks.gpu $(ARGS) && exit $$failed

lint: $(VENV)/dev.installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

$(VENV)/core.installed: PACKAGE := .
$(VENV)/dev.installed: PACKAGE := .[dev]
$(VENV)/core.installed $(VENV)/dev.installed: pyproject.toml $(VENV)/torch.chosen
	@echo "Installing Streampack into $(VENV). The first time, that takes a few minutes."
	"$(BIN)/python" -m pip install --quiet --no-compile '$(TORCH)' --editable '$(PACKAGE)'
	@touch $@

# Transformers' video processors, with which tests compare, need torchvision. Few builds of torch can import it, so it
# lies where only tests/media/videos/reference.py looks.
$(VENV)/reference: | $(VENV)/dev.installed
	"$(BIN)/python" -m pip install --quiet --no-compile --no-deps --target $@ 'torchvision==0.28.*'

# This file changes only when TORCH does.
$(VENV)/torch.chosen: FORCE
	@test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	@echo '$(TORCH)' | cmp -s - $@ || echo '$(TORCH)' > $@
