"""A test for each row of the table of changes that no test of another area covers."""

import platform

import pytest
import torch
from harness import counting, run_program
from torch import nn

import lazyxla
import torch_xla
import torch_xla.core.xla_model as xm
from lazyxla import _torch_private


def output_of(program, **options):
    done = run_program(program, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_forked_child_runs_backward_passes():
    program = """
        import os
        x = torch.ones(1, requires_grad=True)
        x.sum().backward()
        if os.fork() == 0:
            x.sum().backward()
            print(x.grad.item(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert output_of(program) == ["2.0"]


def test_own_ops_keep_loops_and_segments_in_the_graph():
    x, repeats = torch.ones(5, 1, 2).to("xla"), torch.tensor([1, 2]).to("xla")
    with counting() as cost:
        results = [nn.GRU(2, 2).to("xla")(x)[0], torch.repeat_interleave(repeats, output_size=3)]
    assert "stablehlo.while" in xm.get_stablehlo(results[:1])
    assert (cost.executions, cost.fallbacks, results[1].tolist()) == (0, {}, [0, 1, 1])


def test_adam_records_one_fused_op_by_default():
    def ops_of_a_step(**options):
        weight = nn.Parameter(torch.ones(2).to("xla"))
        weight.grad = torch.ones(2).to("xla")
        with lazyxla.step():
            torch.optim.Adam([weight], **options).step()
            return torch_xla._XLAC._get_xla_tensors_text([weight])

    assert "_fused_adam" in ops_of_a_step() and "_fused_adam" not in ops_of_a_step(foreach=True)


@torch.no_grad()
def test_an_encoder_that_was_told_not_to_check_its_mask_makes_no_nested_tensor():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1, mask_check=False).eval()
    assert not encoder.mask_check
    x, padding = torch.ones(1, 2, 4).to("xla"), torch.tensor([[False, True]]).to("xla")
    assert encoder.to("xla")(x, src_key_padding_mask=padding).shape == x.shape


@pytest.mark.skipif(not _torch_private.STORAGES_HAVE_ADDRESSES, reason="this torch cannot swap addresses")
def test_a_storage_refuses_to_swap_its_address():
    a, b = (torch.ones(2).to("xla").untyped_storage() for _ in range(2))
    with pytest.raises(RuntimeError, match="no memory to swap"):
        a._swap_data_ptr_(b)


def test_tolist_and_batch_norm_take_a_dynamic_size():
    x = torch.tensor([[1.0], [0.0], [3.0]]).to("xla")
    with lazyxla.dynamic_shapes():
        rows = x[x[:, 0] > 0]
    with counting() as cost:
        normalized = nn.functional.batch_norm(rows, None, None, training=True, eps=1e-12)
    assert (cost.executions, rows.tolist(), normalized.round().tolist()) == (0, [[1], [3]], [[-1], [1]])


def test_the_gradient_of_a_view_whose_base_was_written_reads_no_size():
    x, weight = torch.tensor([[1.0, 1.0], [0.0, 0.0], [3.0, 3.0]]).to("xla"), torch.ones(2).to("xla").requires_grad_()
    with lazyxla.dynamic_shapes():
        rows = x[x[:, 0] > 0] * weight
    with counting() as cost:
        column = rows[:, 0]
        rows.mul_(2)
        column.sum().backward()
    assert (cost.executions, weight.grad.tolist()) == (0, [8, 0])


def test_a_library_is_patched_when_it_is_imported(tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate" / "__init__.py").touch()
    (tmp_path / "accelerate" / "data_loader.py").write_text("class DataLoaderDispatcher: ...")
    program = f"""
        print("accelerate" in sys.modules)
        sys.path.insert(0, {str(tmp_path)!r})
        from accelerate.data_loader import DataLoaderDispatcher
        print(DataLoaderDispatcher.rng_types)
    """
    assert output_of(program, imports="sys, lazyxla") == ["False", "None"]


def test_a_loaders_thread_has_ended_before_the_interpreter_does():
    program = """
        atexit.register(lambda: print(threading.active_count()))  # The first to be registered runs last.
        import torch, lazyxla
        batches = iter(lazyxla.distributed.DeviceLoader(torch.ones(100, 2)))
        next(batches)
        print(threading.active_count() > 1)
    """
    assert output_of(program, imports="atexit, threading") == ["True", "1"]


def test_the_import_leaves_the_collector_as_it_was():
    program = """
        class Spy:
            def find_spec(self, name, *_):
                if name == "jax":
                    print(gc.isenabled())
        sys.meta_path.insert(0, Spy())
        import lazyxla
        print(gc.isenabled())
    """
    assert output_of(program, imports="gc, sys") == ["False", "True"]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_glibc_keeps_freed_memory():
    program = """
        import ctypes
        from concurrent.futures import ThreadPoolExecutor
        libc, size = ctypes.CDLL(None), 256 << 20
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

        def stays_mapped():
            libc.free(block := libc.malloc(size))
            ranges = (line.split()[0].split("-") for line in open("/proc/self/maps"))
            return any(int(start, 16) <= block + size // 2 < int(end, 16) for start, end in ranges)

        with ThreadPoolExecutor(1) as started_before_the_platform:
            print(stays_mapped(), started_before_the_platform.submit(stays_mapped).result())
            torch.ones(1).to("xla")
            print(stays_mapped(), started_before_the_platform.submit(stays_mapped).result())
    """
    assert output_of(program) == ["False", "False", "True", "True"]


def test_a_fork_gives_no_warning():
    done = run_program("""
        import os
        torch.ones(1).to("xla")
        if os.fork() == 0:
            os._exit(0)
        os.wait()
    """)
    assert done.returncode == 0 and "JAX" not in done.stderr, done.stderr


def test_child_processes_inherit_spmd():
    program = """
        lazyxla.spmd.enable()
        subprocess.run([sys.executable, "-c", "import os; print(os.environ['XLA_USE_SPMD'])"])
    """
    assert output_of(program, imports="subprocess, sys, lazyxla") == ["1"]


def test_ranks_share_the_cores_and_connect_in_silence(monkeypatch):
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    program = """
        os.cpu_count = lambda: 6
        lazyxla.distributed.spawn(lambda rank: os.write(1, f"{os.getenv('PJRT_NPROC')} ".encode()), start_method="fork")
    """
    assert output_of(program, imports="os, lazyxla", CPU_NUM_DEVICES="2") == ["3", "3"]
