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
OLDEST_TRANSFORMERS := $(shell sed -n 's/.*"transformers>=\([0-9.]*\),.*/\1/p' pyproject.toml)
OLDEST := $(abspath $(VENV))/transformers-$(OLDEST_TRANSFORMERS)

PYTEST := $(BIN)/python -m pytest -q -p no:benchmark -n auto --maxprocesses 8 --dist loadgroup

.PHONY: demo test test-slow test-all test-oldest lint format docs bench wheel gpu-check clean

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(ARGS)

# Emulators, simulated GPUs, sanitizers, compilers and long sweeps.
test-slow: $(VENV)/.dev
	$(PYTEST) --simulate-gpus -m "slow or gpu" $(ARGS)

test-all: $(VENV)/.dev
	$(PYTEST) --simulate-gpus $(ARGS)

# It leaves out what that version lacks, and comparisons with its stock trainers, which miscount.
# The tests of a loop of one's own go first, before any trainer has started Accelerate.
# Plugins are not loaded, since that of the newer huggingface_hub is hidden by the older package.
test-oldest: $(VENV)/.dev $(OLDEST)/.installed
	PYTHONPATH=$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q \
		$(patsubst %,tests/hf/test_%.py,loss peft oldest hooked_head patch_trainer sample_weight trl) \
		-m "not slow" -k "not fsdp2 and not (cross_entropy and stock)" $(ARGS)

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

# With the older packages that it needs. All others are those of .venv.
$(OLDEST)/.installed: | $(BIN)/pip
	$(BIN)/pip install --no-compile --no-deps --upgrade --target $(OLDEST) \
		transformers==$(OLDEST_TRANSFORMERS) 'huggingface_hub<2' 'tokenizers<0.23' 'kernels<0.13' \
		'httpx<1' 'httpcore<2'
	touch $@

$(VENV)/.packaging: | $(BIN)/pip
	$(BIN)/pip install auditwheel build patchelf
	touch $@
