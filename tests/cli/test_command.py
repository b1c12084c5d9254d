"""The `lazyxla` command, and its page in a real browser."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

SCRIPT = """
import sys, torch, torch_xla
for length in (2, 3, 4, 5):
    y = torch.ones(length).to("xla").sin()  # </code><img src=x onerror="document.title='run'">
    torch_xla.sync()
print(__name__, sys.argv[1:], y.sum().item() > 0)
sys.exit(3)
"""


def command(*args, **environment):
    program = Path(sys.executable).with_name("lazyxla")
    return subprocess.run([program, *args], capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (script := folder / "<b>odd & name.py").write_text(SCRIPT)
    return command("run", "--html", folder / "page.html", script, "--rate", "2"), script


def test_run_keeps_the_scripts_output_and_status_and_adds_the_summary(ran):
    done, script = ran
    assert (done.returncode, done.stdout) == (3, "__main__ ['--rate', '2'] True\n")
    assert "3 compiles, 1 host read" in done.stderr and f"{script}:4" in done.stderr


def test_the_page_draws_the_steps_and_keeps_source_as_text(ran):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    script, requests = ran[1], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(script.with_name("page.html").as_uri())
        assert page.title() == page.inner_text("h1") == script.name and len(requests) == 1
        assert "<img src=x onerror=" in page.inner_text("#causes") and page.locator("img, script").count() == 0
        heights = [bar.bounding_box()["height"] for bar in page.locator("#timeline .compile").all()]
        assert len(heights) == 5 and min(heights[:2]) > 0 == max(heights[2:4])
        costs = page.locator("meter").evaluate_all("meters => meters.map(meter => meter.value)")
        assert costs == sorted(costs, reverse=True) and len(costs) == 4
        assert "input 0 is [<=32]" in page.inner_text("#padding")


@pytest.mark.optimized
def test_doctor_finds_nothing_wrong_here():
    done = command("doctor")
    assert done.returncode == 0 and "torch 2." in done.stdout and "match the CPU's" in done.stdout


def test_doctor_names_the_other_package_and_a_mismatched_plugin(tmp_path):
    for name, version in ("torch_xla", "2.9.0"), ("jax_cuda13_pjrt", "0.4.1"):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    done = command("doctor", PYTHONPATH=str(tmp_path), PJRT_DEVICE="CUDA")
    assert done.returncode == 1 and "pip uninstall torch_xla" in done.stdout
    assert "jax-cuda13-pjrt is 0.4.1" in done.stdout and "pip install 'jax[cuda13]==" in done.stdout
