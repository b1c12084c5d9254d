"""Views, `.data`, `set_` and `resize_` alias exactly as on the CPU."""

import copy
import io
import pickle

import pytest
import torch
from harness import counting, late_compiles, matches_cpu
from hypothesis import given, settings
from hypothesis import strategies as st

import lazyxla


def ramp(*shape, device="cpu"):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).to(device, copy=True)


def dim_of(x, n):
    return n % max(x.dim(), 1)


def sliced(x, a, b):
    return x[(slice(None),) * dim_of(x, a) + (slice(b % 3, None if a % 2 else -1, 1 + b % 2),)]


def assign_data(x, y, a, b):
    x.data = y.detach() if a % 2 else y.flatten()[: 1 + b] + 1


def resize(x, y, a, b):
    # Only within the storage, since the CPU leaves new bytes unspecified.
    if x.storage_offset() + (1 + a) * (1 + b % 2) <= x.untyped_storage().nbytes() // 4:
        x.resize_(1 + a, 1 + b % 2)


def overlaps_itself(x):
    return torch.arange(1000).as_strided(x.shape, x.stride()).unique().numel() < x.numel()


VIEWS = [
    lambda x, a, b: x.transpose(dim_of(x, a), dim_of(x, b)),
    lambda x, a, b: x.select(dim_of(x, a), b % 2),
    lambda x, a, b: x.unsqueeze(a % (x.dim() + 1)).squeeze(dim_of(x, b)),
    lambda x, a, b: x.view(-1, 1 + a % 3),
    lambda x, a, b: x.reshape(-1),
    lambda x, a, b: x.expand(2, *x.shape),
    lambda x, a, b: x.diagonal(a % 3 - 1),
    lambda x, a, b: x.unfold(dim_of(x, a), 2, 1 + b % 2),
    lambda x, a, b: x.as_strided((2, 2), (1 + a, 1 + b % 2), b),
    lambda x, a, b: x.chunk(2, dim_of(x, a))[-1],
    lambda x, a, b: x.detach(),
    lambda x, a, b: x.clone(),
    lambda x, a, b: x * 2,
    sliced,
]
WRITES = [
    lambda x, y, a, b: x.add_(a),
    lambda x, y, a, b: x.fill_(b),
    lambda x, y, a, b: x.copy_(torch.arange(x.numel()).view(x.shape) - a),
    lambda x, y, a, b: x.sub_(y.sum()),
    lambda x, y, a, b: torch.neg(x.clone(), out=x),
    lambda x, y, a, b: x.view(torch.int32).bitwise_and_(0x7FFFFFFF),
]
REBINDS = [assign_data, resize, lambda x, y, a, b: x.set_(y), lambda x, y, a, b: x.t_()]
SMALL = st.integers(0, 5)
ACTION = st.tuples(
    st.sampled_from(["view", "view", "view", "write", "write", "write", "rebind", "read", "sync"]),
    *[st.integers(0, 99)] * 3,
    SMALL,
    SMALL,
)


@settings(max_examples=150)
@given(st.lists(ACTION, min_size=4, max_size=20))
def test_random_programs_agree_with_the_cpu_on_every_tensor(program):
    pools = {device: [ramp(2, 3, 4, device=device), ramp(4, 5, device=device)] for device in ("cpu", "xla")}

    def act(pool, kind, which, first, second, a, b):
        x, y = pool[first % len(pool)], pool[second % len(pool)]
        if kind == "view":
            pool.append(VIEWS[which % len(VIEWS)](x, a, b))
        elif kind == "write" and not overlaps_itself(x):
            WRITES[which % len(WRITES)](x, y, a, b)
        elif kind == "rebind":
            REBINDS[which % len(REBINDS)](x, y, a, b)
        elif kind == "read":
            return x.tolist()
        elif kind == "sync":
            lazyxla.sync()

    def outcome(device, action):
        try:
            return act(pools[device], *action)
        except (RuntimeError, IndexError) as error:
            return type(error)

    for action in program:
        assert outcome("xla", action) == outcome("cpu", action)
    torch.testing.assert_close(lazyxla.to_cpu(pools["xla"]), pools["cpu"], rtol=1e-6, atol=0)
    for ours, theirs in zip(*pools.values()):
        assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())


def test_assigning_data_of_another_shape_leaves_earlier_views_on_the_old_storage():
    def run(device):
        owner = torch.zeros(10, device=device)
        view = owner.view(-1)
        owner.data = view[:5] + 1
        owner.mul_(3)
        return owner, view

    matches_cpu(run)


def test_growing_a_storage_keeps_its_views():
    def run(device):
        x = ramp(2, 3, device=device)
        column = x[:, 1]
        x.resize_(4, 3)[2:] = 7
        column.add_(10)
        return x, column, x.untyped_storage().nbytes()

    matches_cpu(run)


def test_emptied_storage_refuses_reads_until_it_is_refilled():
    x = ramp(4, device="xla")
    view = x.view(2, 2).t()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="does not fit its storage"):
        view + 1
    x.untyped_storage().resize_(16)
    x.copy_(ramp(4) * 2)
    assert view.tolist() == [[0, 4], [2, 6]]


def test_views_of_another_dtype_and_conjugate_views_write_through():
    def run(device):
        z = torch.tensor([[1 + 2j, 3 - 4j], [5j, 6]]).to(device)
        z.imag[0].mul_(2)
        z.conj()[1].add_(1j)
        z.conj().imag.add_(1)
        raw = ramp(6, device=device)
        raw.view(torch.uint8)[3::4].bitwise_or_(128)
        return z, z.mH @ z, raw, raw[:4].view(torch.float64).view(torch.int16)

    matches_cpu(run)


def test_writes_from_overlapping_memory_are_refused():
    x = ramp(6, device="xla")
    for mistake in (lambda: x[1:].add_(x[:-1]), lambda: x[1:].copy_(x[:-1]), lambda: x[:1].expand(3).copy_(x[3:])):
        with pytest.raises(RuntimeError, match="single memory location"):
            mistake()


def test_module_to_keeps_ties_and_earlier_optimizers():
    def run(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        model.to(device)
        model(torch.tensor([1, 4], device=device)).square().sum().backward()
        optimizer.step()
        return list(model.parameters()), model[0].weight is model[1].weight

    assert matches_cpu(run)[1]


def reloaded(value, **options):
    stream = io.BytesIO()
    torch.save(value, stream, **options)
    # From torch 2.16, the format before zip files cannot be read with `weights_only`.
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=not options)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, reloaded, lambda value: reloaded(value, _use_new_zipfile_serialization=False)]
)
def test_copies_of_tensors_that_share_a_storage_share_a_new_one(duplicate):
    def run(device):
        whole = ramp(3, 4, device=device) + 1
        copies = duplicate([whole, whole.t()[1:3], whole.bfloat16(), torch.nn.Parameter(whole)])
        copies[1].neg_()
        return whole, copies

    matches_cpu(run)


def test_pickle_and_shallow_copy():
    def run(device):
        x = ramp(2, 3, device=device)
        pickled, shallow = pickle.loads(pickle.dumps(x[1])), copy.copy(x)
        x.add_(1)
        return pickled, shallow

    matches_cpu(run)


def test_a_checkpoint_moves_between_devices_by_map_location():
    for source, target in (("cpu", "xla"), ("xla", "cpu")):
        stream = io.BytesIO()
        torch.save(ramp(4, device=source), stream)
        loaded = torch.load(io.BytesIO(stream.getvalue()), map_location=target)
        assert (loaded.device.type, loaded.tolist()) == (target, [0, 1, 2, 3])


def test_a_storage_can_be_made_on_the_device():
    memory = torch.UntypedStorage([1, 2, 3], device="xla")
    assert (memory.device.type, memory.clone().tolist(), torch.UntypedStorage(5).nbytes()) == ("xla", [1, 2, 3], 5)


def test_data_pointers_tell_storages_apart():
    a, b = ramp(4, device="xla"), ramp(4, device="xla")
    assert a.data_ptr() == a.view(2, 2).data_ptr() == a[1:].data_ptr() - 4 != b.data_ptr()
    assert a.data_ptr() == a.untyped_storage().data_ptr()


def test_host_memory_is_never_shared():
    host = ramp(1024)
    x = host.to("xla")
    host.zero_()
    x.cpu().zero_()
    assert x.cpu().equal(ramp(1024))


def test_a_moving_index_stops_compiling():
    cache, total = torch.zeros(3, 12, device="xla"), torch.zeros(3, device="xla")

    def step(t):
        cache[:, t] = torch.full((3,), t + 0.5, device="xla")
        total.add_(cache[:, t])

    assert late_compiles(step, steps=12) == 0
    assert total.tolist() == [72.0] * 3


def test_reading_a_view_of_a_computed_tensor_compiles_nothing():
    x = ramp(4, 5, device="xla")
    with counting() as cost:
        assert (x[2, 3].item(), x.t()[1].tolist()) == (13, [1, 6, 11, 16])
    assert cost.executions == 0
