PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find appliance/ops -type f)
CXX_FILES := $(filter %.cc %.h %.cu %.cuh,$(NATIVE) $(shell find tests/ops -type f))

.PHONY: run test lint format

# MODEL is a bundle folder or a stored model's name; ARGS goes to `gemkiln serve`.
run: .venv/.installed
	$(BIN)/gemkiln serve $(if $(MODEL),"$$MODEL") $(ARGS)

# ARGS goes to pytest, for instance ARGS='-m "not real_width and not install"'.
test: lint
	scripts/install-test-tools
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_WAIT_POLICY=passive \
		$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gemkiln needs Python 3.11 or later. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . --config-settings build-dir=build/ops
	touch $@

.venv/.installed-dev: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]' --config-settings build-dir=build/ops
	touch $@ .venv/.installed
