PYTHON ?= python3
VENV ?= .venv
# The release that the project is developed on.
TORCH ?= torch==2.13.0
JAX ?= jax
# The interpreters of `make versions`.
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.15
# What `make libraries` tests. torchvision's ops load only beside the build of torch that they were made for.
LIBRARY_TORCH ?= torch==2.14.1
LIBRARIES ?= torchvision==0.29.1 diffusers peft sentence-transformers timm torch_geometric torchmetrics
BIN := $(VENV)/bin

# The tests of `make quick`: some of every package, in under 2 minutes on 2 cores.
QUICK := \
	spmd/test_spmd.py::test_program[1x4-specs] \
	distributed/test_processes.py::test_program[2-fork-zero] distributed/test_loader.py \
	ir \
	lowering/test_matmul.py lowering/test_norms.py lowering/test_pointwise.py lowering/test_reductions.py \
	backend/test_disk_cache.py \
	engine/test_cuts.py engine/test_execution.py \
	engine/test_recovery.py::test_a_failed_write_raises_once_and_leaves_the_earlier_value \
	frontend/test_aliasing.py frontend/test_fallback.py frontend/test_lists.py frontend/test_tensors.py \
	frontend/sizes/test_bounded.py frontend/sizes/test_rules.py::test_rules_read_nothing \
	padding/test_errors.py passes/test_pieces.py \
	staging/test_control_flow.py staging/test_jax.py \
	staging/test_regions.py::test_a_training_step_is_one_program_with_one_node_each_way \
	export/test_export.py::test_dynamic_dimensions_stay_dynamic \
	diagnostics/test_explain.py \
	install/test_saving.py install/test_storages.py \
	cli/test_command.py::test_run_keeps_the_scripts_output_and_status_and_adds_the_summary \
	released test_facade.py test_settings.py

.PHONY: demo quick test slow lint libraries models versions bench sweep h100 accelerator bytecode setup

demo: setup
	$(BIN)/python examples/digits.py

quick: bytecode
	$(BIN)/pytest -n 2 $(foreach path,$(QUICK),'tests/$(path)')

test: bytecode
	$(BIN)/pytest -n 2

slow: bytecode
	$(BIN)/pytest -n 2 -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In an environment of its own, since it needs another build of torch, and some 6 GB.
libraries:
	$(MAKE) setup VENV=.venv-libraries TORCH=$(LIBRARY_TORCH) ALSO='$(LIBRARIES)'
	.venv-libraries/bin/pytest -n 2 -m libraries

models: setup
	$(BIN)/pytest -m pretrained tests/libraries

bench: setup
	$(BIN)/python -m benchmarks

# The tests on the oldest and the newest releases that the package is declared for. Another XLA may have other
# faults, so every test compiles with the options that users get.
versions: export PYTEST_ADDOPTS += --optimized
versions:
	$(MAKE) test slow VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) TORCH=torch==2.11.0 JAX=jax==0.10.2
	$(MAKE) test slow VENV=.venv-newest PYTHON=$(NEWEST_PYTHON) TORCH=torch==2.16.0 JAX=jax==0.12.2

# Compiles for an H100, with no GPU. JAX's CUDA plugin is some 3 GB, so it gets an environment of its own.
h100:
	$(MAKE) setup VENV=.venv-h100 JAX='$(subst jax,jax[cuda13],$(JAX))'
	JAX_PLATFORMS=cpu .venv-h100/bin/pytest -m h100 tests/h100

# With the Python on the path, as on a rented machine. It installs and downloads nothing.
accelerator:
	$(PYTHON) -m benchmarks.accelerator

sweep: setup
	$(BIN)/python -m sweep --table docs/ops.md

# The tests start many processes, which would each compile the source where Python is told to cache nothing.
bytecode: setup
	$(BIN)/python -m compileall -q src

setup: $(VENV)/.installed

# One command, so that a conflict is an error. A second one would quietly replace torch or JAX.
$(VENV)/.installed: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet '$(TORCH)' '$(JAX)' $(ALSO) --editable '.[bench,demo,dev]'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
