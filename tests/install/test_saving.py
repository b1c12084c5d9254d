"""`lazyxla.save`, and what a failure in either `save` leaves of the file."""

import contextlib
import io
import os
import stat
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from harness import counting, needs_torchscript
from torch import nn

import lazyxla

NOBODY = 65534
SAVES = {
    "lazyxla": lazyxla.save,
    "torch": torch.save,
    "legacy": lambda data, file: torch.save(data, file, _use_new_zipfile_serialization=False),
}


def failed():
    return torch.ones(4).to("xla")[torch.tensor([9]).to("xla")]


@dataclass
class Holder:
    value: object


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755], ids=oct)
def test_a_file_keeps_its_mode(tmp_path, mode):
    (file := tmp_path / "a.pt").touch()
    file.chmod(mode)
    lazyxla.save(torch.ones(1), file)
    assert stat.S_IMODE(file.stat().st_mode) == mode


def test_a_file_keeps_its_extended_attributes(tmp_path):
    (file := tmp_path / "a.pt").touch()
    try:
        os.setxattr(file, "user.run", b"first")
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")
    lazyxla.save(torch.ones(1), file)
    assert os.getxattr(file, "user.run") == b"first"


def test_the_name_of_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError):
        lazyxla.save(torch.ones(1), f"{tmp_path}/new/")


@contextlib.contextmanager
def without_privileges():
    """Root may write anything."""
    user = os.getuid()
    os.setresuid(user or NOBODY, user or NOBODY, user)
    try:
        yield
    finally:
        os.setresuid(user, user, user)


@pytest.mark.skipif(not hasattr(os, "setresuid"), reason="this system cannot set privileges aside")
def test_the_files_permission_counts_and_not_its_folders():
    # Only its owner can reach `tmp_path`.
    with tempfile.TemporaryDirectory() as folder:
        locked, writable, bad = Path(folder, "locked"), Path(folder, "writable"), failed()
        for file, mode in (locked, 0o444), (writable, 0o666):
            lazyxla.save(torch.ones(999), file)
            file.chmod(mode)
        with pytest.raises(IndexError):
            bad.cpu()
        os.chmod(folder, 0o777)
        with without_privileges(), pytest.raises(PermissionError):
            lazyxla.save(torch.ones(1), locked)
        os.chmod(folder, 0o555)
        with without_privileges():
            lazyxla.save(torch.ones(2), writable)
            with pytest.raises(IndexError):
                lazyxla.save(bad, writable)
        assert (len(torch.load(locked)), len(torch.load(writable))) == (999, 2)


def test_a_new_file_has_the_usual_mode(tmp_path):
    lazyxla.save(torch.ones(1), tmp_path / "ours.pt")
    torch.save(torch.ones(1), tmp_path / "theirs.pt")
    assert (tmp_path / "ours.pt").stat().st_mode == (tmp_path / "theirs.pt").stat().st_mode


@pytest.mark.parametrize("exists", [False, True])
def test_a_symbolic_link_is_followed(tmp_path, exists):
    if exists:
        torch.save(0, tmp_path / "real.pt")
    os.symlink("real.pt", tmp_path / "link.pt")
    lazyxla.save(1, tmp_path / "link.pt")
    assert torch.load(tmp_path / "real.pt") == 1 and (tmp_path / "link.pt").is_symlink()


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        lazyxla.save(torch.ones(1).to("xla"), pipe)
        assert pipe.is_fifo() and torch.load(io.BytesIO(reader.read())).item() == 1


def test_an_open_descriptor_is_written_through(tmp_path):
    with open(tmp_path / "a.pt", "w+b") as stream:
        lazyxla.save(1, f"/dev/fd/{stream.fileno()}")
        assert torch.load(stream) == 1


def test_tensors_are_on_the_cpu_wherever_they_are_and_ties_hold(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to("xla")
    model[1].weight = model[0].weight
    with torch.no_grad():
        model[0].weight.mul_(2)
        model[1].bias.add_(1)
    with counting() as cost:
        lazyxla.save((model, model.state_dict(), Holder(model[0].weight[1])), tmp_path / "a.pt")
    loaded, state, row = torch.load(tmp_path / "a.pt", weights_only=False)
    assert cost.executions == 1 and not model[0].weight.is_cpu
    assert loaded[0].weight is loaded[1].weight and isinstance(loaded[0].weight, nn.Parameter)
    torch.testing.assert_close(loaded.state_dict(), lazyxla.to_cpu(model.state_dict()))
    state["0.weight"].fill_(7)
    assert state["1.weight"].tolist() == loaded[0].weight.tolist() == [row.value.tolist()] * 2 == [[7, 7]] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.float8_e5m2, torch.uint16])
def test_any_dtype_and_view_loads_without_arbitrary_classes(dtype):
    x = torch.arange(6.0).view(2, 3).to(dtype)
    lazyxla.save(x.to("xla").t().conj(), stream := io.BytesIO())
    stream.seek(0)
    loaded = torch.load(stream, weights_only=True)
    assert (loaded.is_cpu, loaded.dtype, loaded.tolist()) == (True, dtype, x.t().conj().tolist())


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_late_error_spares_the_last_checkpoint(tmp_path, save, has_run):
    good = torch.ones(4).to("xla")
    SAVES[save](good, tmp_path / "last.pt")
    bad = failed()
    if has_run:
        with pytest.raises(IndexError):
            bad.cpu()
    for name in "last.pt", "new.pt":
        with pytest.raises(IndexError):
            SAVES[save]([good, Holder(bad)], tmp_path / name)
    assert torch.load(tmp_path / "last.pt", weights_only=False).tolist() == [1] * 4
    assert os.listdir(tmp_path) == ["last.pt"]


@pytest.mark.parametrize("save", SAVES)
def test_an_error_that_a_launched_step_holds_spares_it_too(tmp_path, save):
    torch.save(1, tmp_path / "last.pt")
    bad = failed()
    with contextlib.suppress(IndexError):  # Raised here only if the step has ended already.
        lazyxla.sync()
    with pytest.raises(IndexError):
        SAVES[save](bad, tmp_path / "last.pt")
    assert torch.load(tmp_path / "last.pt") == 1


@needs_torchscript
def test_a_scripted_module_with_a_failed_tensor_spares_it_too(tmp_path):
    module = nn.Linear(1, 1).to("xla")
    torch.jit.save(torch.jit.script(module), tmp_path / "last.pt")
    module.bias = nn.Parameter(failed())
    with pytest.raises(IndexError):
        torch.jit.save(torch.jit.script(module), tmp_path / "last.pt")
    assert torch.equal(torch.jit.load(tmp_path / "last.pt").weight.cpu(), module.weight.cpu())
