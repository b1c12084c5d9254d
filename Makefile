PYTHON ?= python3
VENV ?= .venv
# The release that the project is developed on.
TORCH ?= torch==2.13.0
JAX ?= jax
# The interpreters of `make versions`.
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15
BIN := $(VENV)/bin

.PHONY: demo test slow lint models versions bench sweep setup

demo: setup
	$(BIN)/python examples/digits.py

# The tests start many processes, which would each compile the source where Python is told to cache nothing.
test: setup
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2

slow: setup
	$(BIN)/pytest -n 2 -m slow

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
	$(MAKE) test slow VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) TORCH=torch==2.11.0 JAX=jax==0.10.2
	$(MAKE) test slow VENV=.venv-newest PYTHON=$(NEWEST_PYTHON) TORCH=torch==2.16.0 JAX=jax==0.12.2

sweep: setup
	$(BIN)/python -m sweep --table docs/ops.md

setup: $(VENV)/.installed

# One command, so that a conflict is an error. A second one would quietly replace torch or JAX.
$(VENV)/.installed: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet '$(TORCH)' '$(JAX)' --editable '.[bench,demo,dev]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
