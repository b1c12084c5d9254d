"""The project as a user meets it: the demo, the built wheel and the docs' tables."""

import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import torch_xla
from lazyxla import _settings

ROOT = Path(__file__).parent.parent


def accuracy_of(example):
    done = subprocess.run([sys.executable, ROOT / "examples" / example], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return float(re.search(r"accuracy: ([\d.]+)%", done.stdout)[1]), done.stdout


@pytest.mark.optimized
def test_the_demo_learns_the_digits_on_the_device():
    accuracy, output = accuracy_of("digits.py")
    assert accuracy >= 97 and "fallbacks to the CPU: none" in output
    automatic, without = map(int, re.findall(r": +(\d+) compiles", output))
    assert automatic <= 4 and without > 10


@pytest.mark.slow
def test_the_two_process_example_learns_the_digits():
    assert accuracy_of("digits_parallel.py")[0] >= 97


def test_the_wheel_is_pure_python_and_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    program = "import torch, torch_xla; print(torch_xla.__file__, (torch.ones(2, device='xla') + 1).tolist())"
    (record,) = metadata.distributions(name="torch_xla", path=[str(tmp_path / "site")])
    assert torch_xla.__version__.startswith(record.version) and record.read_text("top_level.txt") in ("", None)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert output == f"{tmp_path}/site/torch_xla/__init__.py [2.0, 2.0]\n"


def test_the_docs_list_every_setting_with_its_help():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [setting.variable for setting in _settings.SETTINGS if setting.help not in page] == []
