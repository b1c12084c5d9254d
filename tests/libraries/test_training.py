"""Transformers' Trainer and Accelerate, unchanged."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

DISTILBERT = "distilbert/distilbert-base-uncased"


@pytest.mark.parametrize(
    ("processes", "arguments"),
    [
        (1, "trainer float32"),
        (1, "trainer bfloat16"),
        (1, "accelerate bfloat16"),
        (2, "accelerate float32"),
        pytest.param(1, f"trainer float32 {DISTILBERT}", marks=pytest.mark.pretrained),
        pytest.param(1, f"trainer bfloat16 {DISTILBERT}", marks=pytest.mark.pretrained),
    ],
)
def test_trains_evaluates_saves_and_resumes(processes, arguments, tmp_path):
    name, *rest = arguments.split()
    command = [sys.executable, Path(__file__).with_name("programs.py"), name, tmp_path, *rest]
    environment = os.environ | {"CPU_NUM_DEVICES": str(processes)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("passed") == processes
