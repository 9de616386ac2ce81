# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# Packages are installed uncompiled, so without a cache each test's subprocess would compile torch.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.c')
BUILD_INPUTS := $(filter csrc/%,$(NATIVE)) setup.py pyproject.toml $(wildcard buildsys/*.py)
KIND ?= $(if $(filter 0,$(RJM_FAST_CUDA)),cpu,cuda)
TORCH ?= torch

PYTEST := $(BIN)/python -m pytest -q -p no:benchmark -n auto --maxprocesses 8 --dist loadgroup

.PHONY: demo test test-slow test-all lint format docs bench wheel gpu-check clean

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

# Emulators, simulated GPUs, sanitizers, compilers and long sweeps.
test-slow: $(VENV)/.dev
	$(PYTEST) --simulate-gpus -m "slow or gpu" $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) --simulate-gpus $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# The pages keep the places that they have in the repository, so that their links hold in both.
docs: $(VENV)/.dev
	rm -rf build/pages && mkdir -p build/pages
	cp -r README.md CHANGELOG.md CONTRIBUTING.md docs build/pages
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.kernels $(ARGS)

# KIND is cuda, cpu or pure. TORCH lists the versions to try it with.
wheel: $(VENV)/.packaging
	rm -rf dist
	$(if $(filter cuda cpu pure,$(KIND)),,$(error KIND must be cuda, cpu or pure))
	RJM_FAST_CUDA=$(if $(filter cuda,$(KIND)),1,0) RJM_FAST_PURE=$(if $(filter pure,$(KIND)),1,0) \
		$(BIN)/python -m build
	$(BIN)/python -m tools.check_wheel $(KIND) dist/*.whl --torch $(TORCH)

# Offline, so in the current Python and not in .venv.
gpu-check: PATH := $(subst $(abspath $(BIN)):,,$(PATH))
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

clean:
	rm -rf build dist wheelhouse rjm_fast/*.so $(VENV)/.demo $(VENV)/.dev

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable . scikit-learn
	touch $@

$(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable '.[dev,experiments]'
	touch $@ $(VENV)/.demo

$(VENV)/.packaging: | $(BIN)/pip
	$(BIN)/pip install auditwheel build patchelf
	touch $@
