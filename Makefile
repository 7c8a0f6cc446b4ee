PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find appliance/ops -type f)
CXX_FILES := $(filter %.cc %.h %.cu %.cuh,$(NATIVE) $(shell find tests -type f))
OPS := appliance/ops
CUDA_BUILD := build/cuda
NVCC_FLAGS := -O2
MARKS ?= not slow and not install and not real_width

# install-nvcc puts nvcc here where the machine has none.
OWN_CUDA := $(wildcard build/nvcc/nvidia/cu13)
ifdef OWN_CUDA
export CUDA_HOME := $(CURDIR)/$(OWN_CUDA)
endif
export PATH := $(if $(CUDA_HOME),$(CUDA_HOME)/bin:)$(PATH):/usr/local/cuda/bin

# Without cached bytecode, each of the tests' many processes would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all test-kits pytest lint format check-gpu

# MODEL is a bundle folder or a stored model's name; ARGS goes to `gemkiln serve`.
run: .venv/.installed
	$(BIN)/gemkiln serve $(if $(MODEL),"$$MODEL") $(ARGS)

# The quicker tests. ARGS goes to pytest, for instance ARGS='tests/cache -k prefix'.
# nvcc comes first, since the library gets its CUDA kernels only if it is there.
test: $(BIN)/pip
	scripts/install-nvcc >/dev/null || echo "The CUDA tests need nvcc 12.9 or later." >&2
	$(MAKE) --no-print-directory lint pytest

# Also the slow tests, and those at the published widths.
test-all:
	$(MAKE) --no-print-directory test MARKS=

# Builds real kits and installs them, one under emulation.
test-kits:
	$(MAKE) --no-print-directory test MARKS=kits ARGS=tests/kits

# Each worker has one core, so torch and BLAS would only spin on a second thread.
pytest: .venv/.installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 \
		$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m '$(MARKS)' $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

# Checks and times the CUDA kernels on this machine's GPU, and looks for races. It needs only nvcc.
check-gpu: $(CUDA_BUILD)/check $(CUDA_BUILD)/kernels.fatbin
	$^
	@command -v compute-sanitizer >/dev/null || { echo "No race check: compute-sanitizer is missing."; exit 0; }; \
	for part in attention delta rows sampling; do \
		compute-sanitizer --tool racecheck --error-exitcode 1 $^ $$part || exit; \
	done

$(CUDA_BUILD)/kernels.fatbin: $(NATIVE)
	@mkdir -p $(@D)
	nvcc --options-file $(OPS)/cuda/nvcc.options $(NVCC_FLAGS) -I$(OPS) $(OPS)/cuda/kernels.cu -o $@

$(CUDA_BUILD)/check: $(NATIVE) $(wildcard tests/ops/cuda/check*)
	@mkdir -p $(@D)
	nvcc --std=c++20 --cudart=none --no-device-link $(NVCC_FLAGS) -I$(OPS) -ldl -o $@ \
		tests/ops/cuda/check*.cc $(OPS)/cuda/driver.cc $(OPS)/cuda/launch.cc $(OPS)/simd/scalar.cc \
		$(patsubst %,$(OPS)/cpu/%.cc,attention delta_net draw linear logits sample screen soft_embedding)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gemkiln needs Python 3.11 or later. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml $(NATIVE) $(OWN_CUDA) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . --config-settings build-dir=build/ops
	touch $@

.venv/.installed-kit: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[kit]' --config-settings build-dir=build/ops
	touch $@ .venv/.installed

.venv/.installed-dev: pyproject.toml $(NATIVE) $(OWN_CUDA) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,kit]' --config-settings build-dir=build/ops
	touch $@ .venv/.installed .venv/.installed-kit
