import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

import lazyxla

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

#: Costly cases, by a part of their ids. CI leaves them out, and `make slow` runs them.
SLOW = (
    "test_programs_hold[4-fork",
    "test_programs_hold[2-fork-sync_batch_norm",
    "test_two_torchrun_nodes",
    "test_trains_evaluates_saves_and_resumes[1-trainer bfloat16]",
    "test_trains_evaluates_saves_and_resumes[1-accelerate bfloat16]",
    "test_trains_evaluates_saves_and_resumes[2-accelerate float32]",
    "test_accelerate_sees_every_row_and_the_true_last_batch[1]",
    "test_a_program_for_the_cpu_runs_there_and_starts_no_platform[2-",
    "test_batches_of_changing_length_compile_at_most_six_times[gpt2]",
    "test_batches_of_changing_length_compile_at_most_six_times[llama]",
    "test_a_model_takes_other_sizes",
    "test_grid_sampling_on_edges_and_ties",
    "test_sample_of_modules",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(part in item.name for part in SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def fresh_step():
    """Each test starts with nothing pending, so that its counts are its own."""
    gc.collect(0)
    lazyxla.sync()
    lazyxla.wait()
    torch.manual_seed(0)
    yield
    # An error that the test leaves unraised is its own, and not the next test's.
    lazyxla.sync(wait=True)
