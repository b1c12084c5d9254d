"""torch_geometric's layers train on sparse adjacencies."""

import pytest
import torch
from harness import counting, late_compiles

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("layout", ["csr", "coo"])
@pytest.mark.parametrize("layer", ["GCNConv", "SAGEConv", "GATConv"])
def test_a_layer_trains_on_a_sparse_adjacency(layer, layout):
    geometric = pytest.importorskip("torch_geometric")

    def run(device):
        torch.manual_seed(0)
        network, features = getattr(geometric.nn, layer)(4, 3).to(device), torch.randn(12, 4).to(device)
        edges = torch.randint(12, (2, 30)).to(device)
        adjacency = getattr(geometric.utils, f"to_torch_{layout}_tensor")(edges, size=(12, 12))
        optimizer = torch.optim.SGD(network.parameters(), 0.1)

        def step(_):
            optimizer.zero_grad()
            network(features, adjacency).square().mean().backward()
            optimizer.step()

        return late_compiles(step, steps=8, warm_up=5), [x.detach().cpu() for x in network.parameters()]

    with counting() as cost:
        torch.testing.assert_close(run("xla"), run("cpu"))
    assert cost.fallbacks == {}
