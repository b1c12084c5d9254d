PYTHON ?= python3
VENV ?= .venv
# The release that the project is developed on.
TORCH ?= torch==2.13.0
JAX ?= jax
BIN := $(VENV)/bin

.PHONY: demo test lint models versions bench sweep setup

demo: setup
	$(BIN)/python examples/digits.py

test: setup
	$(BIN)/pytest -n 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

models: setup
	$(BIN)/pytest -m pretrained tests/libraries

bench: setup
	$(BIN)/python -m benchmarks

# The tests on the oldest and the newest releases that the package is declared for.
versions:
	$(MAKE) test VENV=.venv-oldest TORCH=torch==2.11.0 JAX=jax==0.10.2
	$(MAKE) test VENV=.venv-newest TORCH=torch==2.14.1

sweep: setup
	$(BIN)/python -m sweep --table docs/ops.md

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' '$(JAX)'
	$(BIN)/pip install --quiet --editable '.[bench,demo,dev]'
	touch $@
