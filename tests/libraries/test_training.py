"""Transformers' Trainer and Accelerate, unchanged."""

from pathlib import Path

import pytest
from harness import run_script, slow

DISTILBERT = "distilbert/distilbert-base-uncased"


def passes(processes, arguments, folder):
    name, *rest = arguments.split()
    done = run_script(Path(__file__).with_name("programs.py"), name, folder, *rest, CPU_NUM_DEVICES=processes)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("passed") == processes


@pytest.mark.parametrize(
    ("processes", "arguments"),
    [
        (1, "trainer float32"),
        slow(1, "trainer bfloat16"),
        slow(1, "accelerate bfloat16"),
        slow(2, "accelerate float32"),
        pytest.param(1, f"trainer float32 {DISTILBERT}", marks=pytest.mark.pretrained),
        pytest.param(1, f"trainer bfloat16 {DISTILBERT}", marks=pytest.mark.pretrained),
    ],
)
def test_trains_evaluates_saves_and_resumes(processes, arguments, tmp_path):
    passes(processes, arguments, tmp_path)


@pytest.mark.parametrize("processes", [slow(1), 2])
def test_accelerate_sees_every_row_and_the_true_last_batch(processes, tmp_path):
    passes(processes, "positions", tmp_path)


@pytest.mark.parametrize(
    "model", [pytest.param("", id="small"), pytest.param(DISTILBERT, marks=pytest.mark.pretrained)]
)
def test_trainer_fine_tunes_evaluates_and_predicts_as_on_the_cpu(model, tmp_path):
    passes(1, f"predictions {model}", tmp_path)
