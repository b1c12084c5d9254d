"""A setting in another spelling is obeyed or refused."""

import pytest
import torch
from harness import run_program

import lazyxla
from lazyxla import _settings


@pytest.mark.parametrize(
    "text", ["NONZERO:Masked_Select", "nonzero,masked_select", "masked-select nonzero", "nonzero|nms;maskedselect"]
)
def test_experiments_in_any_case_and_with_any_separator(text, monkeypatch):
    x = torch.ones(3).to("xla")
    monkeypatch.setenv("XLA_EXPERIMENTAL", text)
    assert [str(found.shape[0]) for found in (x.nonzero(), x.masked_select(x > 0))] == ["<=3", "<=3"]
    assert _settings.left_out("tpu") == []


def test_an_unknown_experiment_is_reported_and_the_others_hold(monkeypatch):
    monkeypatch.setenv("XLA_EXPERIMENTAL", "nonzero:masked_selct")
    assert _settings.experimental.get() == {"nonzero"}
    assert "masked_selct' has an unknown name" in _settings.left_out("tpu")[0]


@pytest.mark.parametrize(
    ("setting", "text", "value"),
    [
        (_settings.device_type, " cuda ", "CUDA"),
        (_settings.dump_format, "StableHLO", "STABLEHLO"),
        (_settings.sync_wait, "True", True),
        (_settings.value_checks, "false", False),
    ],
)
def test_choices_in_any_case(setting, text, value, monkeypatch):
    monkeypatch.setenv(setting.variable, text)
    assert setting.get() == value


@pytest.mark.parametrize("setting", [each for each in _settings.SETTINGS if isinstance(each.default, int)])
def test_numbers_and_flags_with_a_separator_are_refused(setting, monkeypatch):
    monkeypatch.setenv(setting.variable, "1,000")
    with pytest.raises(ValueError, match=f"{setting.variable}='1,000' is not valid"):
        setting.get()


@pytest.mark.parametrize("name", ["xla_sync_wait", "XLA-SYNC-WAIT", "XLA_SYNCWAIT"])
def test_a_misspelled_variable_is_refused_if_it_would_change_something(name, monkeypatch):
    monkeypatch.setenv(name, "0")
    _settings.refuse_misspelled()
    monkeypatch.setenv(name, "1")
    with pytest.raises(ValueError, match=f"{name} is set, but the setting is spelled XLA_SYNC_WAIT"):
        _settings.refuse_misspelled()


def test_the_device_does_not_start_beside_a_misspelled_variable():
    done = run_program("torch.ones(1, device='xla').item()", xla_use_spmd="1")
    assert done.returncode == 1 and "is spelled XLA_USE_SPMD" in done.stderr


def test_a_variable_without_effect_is_reported_in_any_case(monkeypatch):
    monkeypatch.setenv("xla_use_bf16", "TRUE")
    assert "xla_use_bf16 is set, but has no effect" in _settings.left_out("tpu")[0]


def test_a_precision_in_another_case_is_refused():
    with pytest.raises(ValueError, match="The choices are"):
        lazyxla.set_matmul_precision("HIGH")
