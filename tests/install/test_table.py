"""The table of changes is complete, and its rows name tests and functions that exist."""

import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import run_program
from install import page

from lazyxla._install.change import MadeBy
from lazyxla._install.table import CHANGES

HERE = Path(__file__).parent


def test_each_row_names_a_test_that_exists():
    def functions(pattern):
        sources = (file.read_text() for file in HERE.parent.rglob(pattern))
        return {name for source in sources for name in re.findall(r"^def (\w+)\(", source, re.MULTILINE)}

    tests = {name for name in functions("test_*.py") if name.startswith("test_")} | functions("*programs.py")
    assert [row.test for row in CHANGES if row.test not in tests] == []


@pytest.mark.parametrize("maker", sorted({row.how.maker for row in CHANGES if isinstance(row.how, MadeBy)}))
def test_what_makes_a_change_at_another_moment_exists(maker):
    assert pkgutil.resolve_name(maker).__name__


def test_the_page_shows_the_rows():
    assert page.PAGE.read_text() == page.up_to_date(), "Run: python tests/install/page.py"


@pytest.fixture(scope="module")
def report():
    """What a fresh process finds when it compares its state before and after the import."""
    listing = run_program("""
        import sys
        specs = {name: getattr(module, "__spec__", None) for name, module in list(sys.modules.items())}
        print(*(name for name, spec in specs.items() if spec and spec.loader and spec.name == name))
    """)
    command = [sys.executable, HERE / "snapshots.py", *listing.stdout.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, listing.stderr + done.stderr
    return json.loads(done.stdout)


def test_only_install_changes_anything(report):
    assert report["without install"] == []


def test_a_row_names_each_attribute_that_the_import_changes(report):
    assert {"torch.Generator", "torch.Tensor.tolist", "_signal.signal", "sys.meta_path"} <= set(report["changed"])
    assert report["in no row"] == []
