"""The docs' table of PyTorch/XLA's modules and variables is true, and a mismatched installation is named."""

import importlib
import pkgutil
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from harness import counting, matches_cpu, run_program

import lazyxla
import torch_xla
import torch_xla.core.xla_model as xm
from lazyxla import _requirements, _settings
from torch_xla import _left_out
from torch_xla.test import test_utils
from torch_xla.utils import checkpoint, serialization

SOURCE = Path(lazyxla.__file__).parent
PAGE = (Path(__file__).parent.parent / "docs" / "compatibility.md").read_text()

#: The modules below `torch_xla` that PyTorch/XLA does not have.
OUR_OWN = {"_left_out", "_dimension_size", "distributed.spmd._autograd"}


def table(heading):
    """The status of each name in the first column."""
    section = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (supported|different|left out) \|", section, re.MULTILINE)
    return {name: status for names, status in rows for name in re.findall(r"`(.*?)`", names)}


def test_every_module_is_listed_as_it_is():
    modules = table("Modules")
    present = {info.name.partition(".")[2] for info in pkgutil.walk_packages(torch_xla.__path__, "torch_xla.")}
    present |= set(_left_out.ALIASES)
    assert {name for name, status in modules.items() if status != "left out"} == present - OUR_OWN
    assert {name for name, status in modules.items() if status == "left out"} == set(_left_out.MODULES)
    for name in present:
        importlib.import_module(f"torch_xla.{name}")
    assert importlib.import_module("torch_xla.distributed.spmd.xla_sharding").Mesh is lazyxla.spmd.Mesh
    for name in _left_out.MODULES:
        with pytest.raises(ImportError, match=rf"leaves out torch_xla\.{name}\. Instead, \w"):
            importlib.import_module(f"torch_xla.{name}")
    with pytest.raises(AttributeError, match=r"Instead, use `torch_xla\.runtime`"):
        xm.get_ordinal()


def test_every_variable_is_listed_as_it_is():
    variables = table("Environment variables")
    ours = {setting.variable for setting in _settings.SETTINGS if not setting.variable.startswith("LAZYXLA_")}
    read_by_xla = {"XLA_FLAGS", "LIBTPU_INIT_ARGS", "TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS", "TF_CPP_MIN_LOG_LEVEL"}
    assert {name for name, status in variables.items() if status != "left out"} == ours | read_by_xla
    assert {name for name, status in variables.items() if status == "left out"} >= set(_settings.LEFT_OUT)


def test_the_check_of_private_names_passes_here_and_finds_one_that_is_gone(monkeypatch):
    sources = [file.read_text() for file in (SOURCE / "_jax_private.py", *(SOURCE / "_torch_private").glob("*.py"))]
    assert [name for source in sources for name in _requirements.missing_private_names(source)] == []
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    monkeypatch.setattr(_requirements, "TORCH_TESTED", ((2, 0), (2, 1)))
    with pytest.raises(ImportError, match=r"lacks torch\._C\._current_graph_task_id.*pip install 'torch==2\.1\.\*'"):
        _requirements.check()


@pytest.mark.parametrize(
    ("versions", "message"),
    [({"torch": "2.9.0"}, "pip install 'torch>=2.11'"), ({"jaxlib": "0.99.0"}, "pip install 'jax==0.99.0'")],
)
def test_a_mismatched_library_is_named_with_its_command(monkeypatch, versions, message):
    installed = _requirements.version_of
    monkeypatch.setattr(_requirements, "version_of", lambda name: versions.get(name) or installed(name))
    with pytest.raises(ImportError, match=re.escape(message)):
        _requirements.check()


def test_an_installed_pytorch_xla_is_named_at_the_import(tmp_path, monkeypatch):
    assert _requirements.pytorch_xla_problem() is None
    (tmp_path / "torch_xla-2.8.1.dist-info").mkdir()
    (tmp_path / "torch_xla-2.8.1.dist-info" / "METADATA").write_text("Name: torch-xla\nVersion: 2.8.1\n")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    with pytest.warns(RuntimeWarning, match="PyTorch/XLA 2.8.1 is installed .* `pip uninstall torch_xla`"):
        _requirements.check()


def test_the_distribution_is_found_where_an_installer_has_removed_its_record(monkeypatch):
    installed = metadata.version("torch_xla")
    monkeypatch.setattr(sys, "path", [])
    assert metadata.version("torch-xla") == installed


def test_a_missing_plugin_never_becomes_a_run_on_the_cpu():
    if not _requirements.plugin_problem("cuda"):
        pytest.skip("the CUDA plugin is installed")
    done = run_program("print(torch.ones(1).to('xla'))", PJRT_DEVICE="CUDA")
    assert done.returncode and not done.stdout and "pip install 'jax[cuda13]==" in done.stderr


def test_serialization_and_logging(tmp_path, capsys):
    serialization.save({"x": [torch.ones(2, device="xla")], "step": 3}, tmp_path / "file")
    torch.testing.assert_close(serialization.load(tmp_path / "file"), {"x": [torch.ones(2)], "step": 3})
    test_utils.print_training_update(torch_xla.device(), 7, torch.ones((), device="xla"), 2, 3, epoch=1)
    assert "| Training Device=xla:0/0 Epoch=1 Step=7 Loss=1.00000 Rate=2.00" in capsys.readouterr().out


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_checkpoint_gives_the_gradient_behind_a_barrier(is_reentrant):
    def gradient(x):
        checkpoint.checkpoint(lambda y: y.sin().exp(), x * 2, use_reentrant=is_reentrant).sum().backward()
        return x.grad

    matches_cpu(gradient, torch.randn(3, requires_grad=True))
    assert "optimization_barrier" in xm.get_stablehlo([gradient(torch.ones(3, device="xla", requires_grad=True))])


def test_compile_options_reach_xla_and_the_key():
    x = torch.ones(5).to("xla")

    def run(options):
        with counting() as cost:
            y = torch_xla.compile(lambda: x.sinh(), custom_compile_options=options)()
        torch.testing.assert_close(y.cpu(), torch.ones(5).sinh())
        return cost.compiles

    run(None)
    assert [run({"xla_cpu_enable_fast_math": "False"}), run(None)] == [1, 0]
    with pytest.raises(lazyxla.CompileError, match="no_such_option"):
        run({"no_such_option": 1})
