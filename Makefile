PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install
INSTALL := $(PIP_INSTALL) --quiet --constraint constraints.txt

.PHONY: run test setup lint

run: .venv/base
	$(BIN)/adjepa-bench run --model centered

# One core for each test: threads that share a core spend their time spinning.
test: .venv/all
	OMP_NUM_THREADS=1 LOKY_MAX_CPU_COUNT=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

setup: .venv/all

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[all]"
	$(INSTALL) --no-deps dm_control
	touch .venv/base $@
