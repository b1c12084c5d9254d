"""Dumps of the graph, and the profiler."""

import gzip
import urllib.error
import urllib.request

import pytest
import torch
from harness import counting

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp


def test_dumps_show_the_pending_ops_and_run_nothing():
    x = torch.ones(2, 3).to("xla")
    y, other = x.sin(), x.cos()
    with counting() as cost:
        assert "f32[2,3]" in (hlo := torch_xla._XLAC._get_xla_tensors_hlo([y, x])) and " sine(" in hlo
        assert "stablehlo.sine" in xm.get_stablehlo([y]) and "cosine" not in xm.get_stablehlo([y])
        assert "stablehlo.cosine" in xm.get_stablehlo() and xm.get_stablehlo_bytecode([other])[:4] == b"ML\xefR"
    assert cost.compiles == cost.executions == 0
    torch.testing.assert_close(y.cpu(), torch.ones(2, 3).sin())


def test_memory_info_has_a_peak():
    info = xm.get_memory_info()
    assert info["bytes_used"] <= info["peak_bytes_used"] <= info["bytes_limit"]


def trace_in(folder):
    (file,) = folder.rglob("*.trace.json.gz")
    return gzip.decompress(file.read_bytes()).decode()


def test_a_trace_has_the_annotations_and_the_programs(tmp_path):
    xp.start_trace(tmp_path)
    with xp.StepTrace("my_step", step_num=3), xp.Trace("my_forward"):
        y = xp.trace_me("my_function")(torch.sin)(torch.ones(64, device="xla"))
    xp.stop_trace()
    assert all(name in trace_in(tmp_path) for name in ("my_step", "my_forward", "my_function", "jit_step"))
    assert not torch_xla._XLAC._check_tensor_need_materialization([y])[0]


def test_the_server_listens_on_loopback_and_gives_a_trace(tmp_path):
    server = xp.start_server(0)
    try:
        assert server.host == "127.0.0.1"
        capture = xp.trace_detached(f"127.0.0.1:{server.port}", tmp_path, duration_ms=200)
        while capture.is_alive():
            with xp.Trace("while_serving"):
                capture.join(0.01)
        assert "while_serving" in trace_in(tmp_path)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="400"):
            opener.open(f"http://127.0.0.1:{server.port}", b"[1, 2, 1]")
    finally:
        server.close()
