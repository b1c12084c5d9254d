"""PyTorch/XLA's smaller modules, each of which is a thin adapter."""

import copy
import json
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import counting, matches_cpu, recorded_ops, run_program
from torch import nn

import torch_xla
import torch_xla.runtime as xr
from torch_xla.debug import graph_saver, metrics_saver
from torch_xla.distributed.xla_multiprocessing import MpSerialExecutor
from torch_xla.experimental import callback, gru
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.splash_attention import SplashAttentionConfig, splash_attention
from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear
from torch_xla.utils.buffer_donor_context import alias_with_buffer_donor_config


@pytest.mark.parametrize("in_a_tuple", [False, True])
def test_gradient_accumulation_is_one_loop_that_adds_the_mean_gradient(in_a_tuple):
    cpu, x, y = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(5, 2, 3), torch.randn(5, 2, 1)
    model, rows = copy.deepcopy(cpu).to("xla"), (x.to("xla"), y.to("xla"))

    def train_step(x, y, total):
        loss = F.mse_loss(model(x), y)
        total += loss
        return loss, total

    start = torch.zeros((), device="xla")
    with counting() as cost:
        alone = gradient_accumulation(lambda x, y: F.mse_loss(model(x), y), rows, model)
        mean, total = gradient_accumulation(train_step, rows, model, (start,) if in_a_tuple else start)
    want = F.mse_loss(cpu(x), y)
    (want * 2).backward()
    assert "ControlFlowOpByOp" not in cost.counters and "xla::scan" in recorded_ops(mean)
    torch.testing.assert_close([alone, mean, total / 5], [want] * 3, check_device=False)
    torch.testing.assert_close(*([each.grad.cpu() for each in net.parameters()] for net in (model, cpu)))


def test_the_gru_is_a_loop():
    layer, x = gru.GRU(3, 2), torch.randn(9, 1, 3)
    matches_cpu(lambda x: layer.to(x.device)(x), x)
    assert len(recorded_ops(layer(x.to("xla"))[0])) == len(recorded_ops(layer(x[:2].to("xla"))[0]))


def test_a_dimensions_size_is_an_integer_and_a_tensor():
    x = torch.ones(3, 5, device="xla")
    size = torch_xla._XLAC._get_xla_tensor_dimension_size(x, 1)
    assert (size == 5) is True and isinstance(size, int) and json.dumps([size]) == "[5]" and {5: 1}[size]
    assert torch.zeros(size).shape == x[0, :size].shape == x.view(size, -1).shape[:1] and (x * size).sum() == 75
    assert (size.item(), size.shape, size.dtype, size.device.type) == (5, (), torch.int32, "xla")
    assert size.cpu().equal(torch.tensor(5, dtype=torch.int32)) and (2 * size - 1).item() == 9
    assert torch.zeros(size, 2).shape == x[:1, :1].expand(size, 2).shape == (5, 2) and torch.arange(size).sum() == 10
    assert type(copy.deepcopy(size)) is int


def test_the_device_type_can_be_set_until_the_first_use():
    done = run_program("""
        import torch_xla.runtime as xr
        xr.set_device_type("TPU")
        print(xr.device_type())
        xr.set_device_type("cpu")
        print(torch.ones(1, device="xla").item(), xr.device_type())
        xr.set_device_type("CPU")
        xr.set_device_type("TPU")
    """)
    assert done.stdout.split() == ["TPU", "1.0", "CPU"] and "cannot become TPU" in done.stderr
    with pytest.raises(ValueError, match="the choices are"):
        xr.set_device_type("NEURON")


@pytest.mark.parametrize("has_zero_point", [False, True])
@pytest.mark.parametrize("form", ["plain", "blocks", "activations"])
def test_a_quantized_layer_has_the_weights_that_its_integers_stand_for(form, has_zero_point):
    x, integers = torch.randn(2, 3, 8), torch.randint(-8, 8, (6, 8), dtype=torch.int8)
    scale, zero = torch.rand(2, 6, 2 if form == "blocks" else 1)
    weights = (integers.view(6, scale.shape[1], -1) * scale[..., None] - zero[..., None] * has_zero_point).flatten(1)
    given = (integers.T.reshape(2, 4, 6), scale.T, zero.T) if form == "blocks" else (integers, scale[:, 0], zero[:, 0])
    options = {"block_size": 4 if form == "blocks" else -1, "quantize_activation": form == "activations"}
    layer = XlaQuantizedLinear(8, 6, not has_zero_point, **options)
    layer.load_quantized_weight(*given[: 2 + has_zero_point])
    XlaQuantizedLinear(8, 6, not has_zero_point, **options).load_state_dict(layer.state_dict())
    step = x.abs().amax(-1, keepdim=True) / 127
    want = F.linear((x / step).round() * step if form == "activations" else x, weights)
    torch.testing.assert_close(matches_cpu(lambda x: layer.to(x.device)(x), x), want)
    torch.testing.assert_close(torch.ops.xla.quantized_matmul(x, *given[: 2 + has_zero_point], **options), want)


def test_splash_attention_is_causal_and_unscaled():
    q, k, v = torch.randn(3, 2, 2, 6, 4)
    config = SplashAttentionConfig().to_json()
    got = splash_attention(q.to("xla"), k.to("xla"), v.to("xla"), config)
    torch.testing.assert_close(got.cpu(), F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1))
    with pytest.raises(NotImplementedError, match="Use flex_attention"):
        splash_attention(got, got, got, config, attn_logits_soft_cap=30.0)


def test_a_callback_gets_its_tensor_once_that_is_ready():
    seen, has_seen, x = [], threading.Event(), torch.ones(2, device="xla") * 3
    callback.on_ready_callback(x, lambda tensor: (seen.append(tensor.tolist()), has_seen.set()))
    assert callback.on_ready_event(x).wait(60) and has_seen.wait(60) and seen == [[3, 3]]


def test_requests_to_donate_leave_a_tensor_that_is_still_in_use():
    import torch_xla.experimental.dynamo_set_buffer_donor  # noqa: F401

    def double(x):
        torch.ops.xla.dynamo_set_buffer_donor_(x, True)
        return x * 2

    x = torch.ones(2).to("xla")
    with alias_with_buffer_donor_config():
        assert (torch.compile(double, fullgraph=True)(x) + x).tolist() == [3, 3]


def test_graphs_and_metrics_are_saved_on_request(tmp_path):
    graph_saver.save_tensors_graph(tmp_path, "sine", [torch.ones(2, device="xla").sin()])
    assert "aten::sin" in next(tmp_path.glob("sine-*.text")).read_text()
    metrics_saver.save_metrics(tmp_path / "metrics")
    assert "Counter: xla::sin" in (tmp_path / "metrics").read_text()


def test_the_earlier_init_method_and_the_serial_executor():
    import torch_xla.experimental.pjrt_backend  # noqa: F401

    dist.init_process_group("xla", init_method="pjrt://")
    try:
        assert MpSerialExecutor().run(dist.get_world_size) == 1
    finally:
        dist.destroy_process_group()
