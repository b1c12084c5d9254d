"""Programs kept on disk."""

import numpy as np
import pytest
import torch
from harness import counting, run_program

import lazyxla
from lazyxla._backend import disk_cache
from lazyxla._engine.engine import engine
from torch_xla.core.xla_builder import call_jax


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_chosen", None)
    lazyxla.initialize_cache(tmp_path / "programs")
    return tmp_path / "programs"


def compiles(size=5):
    """Runs a program that donates its input and checks an index, as a new process would."""
    engine.forget_programs()
    x = torch.ones(size, dtype=torch.float64).to("xla")
    with counting() as cost:
        assert x.add_(x[torch.tensor([1]).to("xla")]).tolist() == [2] * size
    return cost.compiles


def test_another_process_compiles_nothing(tmp_path):
    program = "print(torch.arange(4.0, device='xla').cumsum(0).tolist(), lazyxla.metrics.compiles())"
    outputs = [run_program(program, XLA_PERSISTENT_CACHE_PATH=str(tmp_path)).stdout for _ in range(2)]
    assert outputs == ["[0.0, 1.0, 3.0, 6.0] 1\n", "[0.0, 1.0, 3.0, 6.0] 0\n"]


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda data: data[:-9], "truncated"), (lambda data: b"x" + data, "format")]
)
def test_a_bad_entry_is_compiled_again_with_a_warning(folder, damage, cause):
    assert (compiles(), compiles()) == (1, 0)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(UserWarning, match=cause):
        assert compiles() == 1
    assert compiles() == 0 and folder.stat().st_mode & 0o077 == 0


def test_programs_that_differ_only_in_a_large_constant_have_their_own_entries(folder):
    for table in np.arange(8192, dtype=np.float32).reshape(2, -1):
        result = call_jax(lambda x, table=table: x + table, (torch.zeros(4096).to("xla"),))
        assert result.tolist() == table.tolist()
    assert len(list(folder.iterdir())) == 2


def test_a_read_only_cache_is_not_written(folder):
    compiles(5)
    lazyxla.initialize_cache(folder, readonly=True)
    assert (compiles(5), compiles(6), compiles(6), len(list(folder.iterdir()))) == (0, 1, 1, 1)


def test_the_folder_is_bounded(folder, monkeypatch):
    compiles(5)
    monkeypatch.setenv("LAZYXLA_PERSISTENT_CACHE_BYTES", str(next(folder.iterdir()).stat().st_size * 3 // 2))
    assert (compiles(6), compiles(6), len(list(folder.iterdir()))) == (1, 0, 1)
