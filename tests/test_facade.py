"""PyTorch/XLA's names, for one process."""

import collections

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu


def test_devices_and_runtime():
    assert torch_xla.device() == xm.xla_device() == torch_xla.devices()[0] == torch.ones(1, device="xla").device
    assert (xr.device_type(), xr.world_size(), xr.global_ordinal(), xm.is_master_ordinal()) == ("CPU", 1, 0, True)


def test_metrics_have_upstreams_names():
    met.clear_all()
    x = torch.ones(19).to("xla").abs()
    x = torch.ops.aten._add_relu(x, x)
    xm.mark_step()
    xm.wait_device_ops()
    count, total, samples = met.metric_data("ExecuteTime")
    assert (count, len(samples), x.shape) == (1, 1, (19,)) and total > 0
    assert [met.counter_value(name) for name in ("xla::abs", "aten::_add_relu", "MarkStep", "other")] == [1, 1, 1, None]
    assert met.executed_fallback_ops() == ["aten::_add_relu"]
    assert "Counter: aten::_add_relu\n  Value: 1" in met.short_metrics_report()
    assert "Metric: TransferToDeviceTime\n  TotalSamples: 2" in met.metrics_report()


def test_save_writes_cpu_tensors_and_never_half_a_file(tmp_path):
    path, weight = tmp_path / "state.pt", torch.ones(2, device="xla") * 3
    xm.save(collections.OrderedDict(a=weight, tied=weight, step=4), path)
    with pytest.raises(Exception, match=r"pickle|lambda"):
        xm.save({"a": weight, "bad": lambda: 0}, path)
    loaded = torch.load(path)
    assert (loaded["a"].device.type, loaded["a"].tolist(), loaded["step"]) == ("cpu", [3, 3], 4)
    assert loaded["a"] is loaded["tied"] and list(tmp_path.iterdir()) == [path]


def test_collectives_of_one_process_are_copies():
    x = torch.arange(4.0).to("xla")
    results = xm.all_reduce(xm.REDUCE_SUM, x, scale=2), xm.all_gather(x), xm.reduce_scatter(xm.REDUCE_MAX, x, 1, 0, 1)
    x.zero_()
    assert [result.tolist() for result in results] == [[0, 2, 4, 6], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert xm.mesh_reduce("tag", 3, sum) == 3


def test_the_device_loader_uploads_and_ends_a_step_at_each_batch():
    batches = xu.SampleGenerator({"x": torch.ones(2), "name": "a"}, 5)
    steps = met.counter_value("MarkStep")
    seen = [(batch["x"].device.type, batch["name"]) for batch in pl.MpDeviceLoader(batches, torch_xla.device())]
    assert (seen, met.counter_value("MarkStep") - steps) == ([("xla", "a")] * 5, 6)


def test_the_device_loader_passes_on_a_loaders_error():
    def failing():
        yield torch.ones(1)
        raise OSError("disk gone")

    batches = pl.ParallelLoader(failing(), [torch_xla.device()]).per_device_loader(torch_xla.device())
    assert next(batches).item() == 1
    with pytest.raises(OSError, match="disk gone"):
        next(batches)
