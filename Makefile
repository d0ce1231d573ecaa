PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
BIN := $(VENV)/bin
# On a machine with no network, name a Python that has the packages: make gpu-check GPU_PYTHON=python3
GPU_PYTHON ?= $(BIN)/python

.PHONY: install demo test lint gpu-check gpu-wheels

install: $(VENV)/.installed

# An environment of another Python is made again, if this file made it. uv fetches a Python that is missing.
$(VENV)/.installed: pyproject.toml .python-version
	@$(BIN)/python -V 2>/dev/null | grep -qF ' $(PYTHON_VERSION).' || { \
	  test -e $@ -o ! -e $(BIN)/python || { echo "$(VENV) is not Python $(PYTHON_VERSION). Move it away." >&2; exit 1; }; \
	  $(PYTHON) -m venv $(if $(wildcard $@),--clear) $(VENV) 2>/dev/null \
	  || uv venv -q --seed $(if $(wildcard $@),--clear,--allow-existing) -p $(PYTHON_VERSION) $(VENV) 2>/dev/null \
	  || { echo "Install Python $(PYTHON_VERSION) with its venv module, or install uv, which fetches it." >&2; exit 1; }; }
	@$(BIN)/python -m pip -V >/dev/null 2>&1 || $(BIN)/python -m ensurepip >/dev/null
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/tdma-scale demo

test: install
	$(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist loadgroup $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@# import-linter follows neither links nor packages without __init__.py, so it reads a copy.
	rm -rf build/imports && mkdir -p build/imports && cp -RL tdma_scale build/imports
	cd build/imports && touch tdma_scale/kernels/__init__.py tdma_scale/shards/__init__.py \
	&& PYTHONPATH=. $(abspath $(BIN))/lint-imports --no-cache --no-logo ../../pyproject.toml

gpu-check: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),install)
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-wheels: install
	$(BIN)/python -m benchmarks.gpu_check.wheels $(ARGS)
