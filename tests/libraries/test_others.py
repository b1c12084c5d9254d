"""One program for each of several libraries, unchanged, beside the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import counting

import lazyxla

pytestmark = pytest.mark.libraries

STEPS, WARM_UP = 6, 3


def trains_as_on_the_cpu(model, loss_of):
    """`loss_of(model, device)` is trained on each device. The last steps must each be one known program."""

    def train(model, device):
        optimizer, losses, costs = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), [], []
        for _ in range(STEPS):
            with counting() as cost:
                optimizer.zero_grad()
                loss = loss_of(model, device)
                loss.backward()
                optimizer.step()
            losses.append(loss.detach())
            costs.append(cost)
        return lazyxla.to_cpu([losses, model.state_dict()]), costs

    (got, costs), (want, _) = (train(copy.deepcopy(model).to(device), device) for device in ("xla", "cpu"))
    torch.testing.assert_close(got, want)
    assert want[0][-1] < want[0][0]
    assert [(cost.compiles, cost.fallbacks) for cost in costs[WARM_UP:]] == [(0, {})] * (STEPS - WARM_UP)


def test_peft_trains_saves_and_merges_an_adapter(tmp_path):
    import peft
    import transformers

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16, "intermediate_size": 24}
    base, tokens = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes)),
        torch.randint(40, (2, 9)),
    )
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    trains_as_on_the_cpu(model, lambda model, device: model(tokens.to(device), labels=tokens.to(device)).loss)

    want = model(tokens).logits
    model.to("xla").save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(base.to("xla"), tmp_path).merge_and_unload()
    torch.testing.assert_close(merged(tokens.to("xla")).logits.cpu(), want)


def test_timm_trains_a_network():
    import timm

    model, images = timm.create_model("test_efficientnet", num_classes=3).double(), torch.randn(4, 3, 64, 64).double()
    labels = torch.tensor([0, 1, 2, 1])
    trains_as_on_the_cpu(model, lambda model, device: F.cross_entropy(model(images.to(device)), labels.to(device)))


def test_sentence_transformers_encodes():
    from sentence_transformers import SentenceTransformer

    sentences = ["The device is lazy.", "A whole step runs as one program.", "Tea, please."]
    ours, theirs = (
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=name) for name in ("xla", "cpu")
    )
    ours.encode(sentences[::-1])
    with counting() as cost:
        torch.testing.assert_close(ours.encode(sentences), theirs.encode(sentences))
    assert (cost.compiles, cost.fallbacks) == (0, {}) and cost.executions


def test_torch_geometric_trains_a_graph_network():
    from torch_geometric import nn as gnn

    layers = [
        (gnn.GCNConv(5, 8), "x, edges -> x"),
        torch.nn.ReLU(),
        (gnn.GATConv(8, 4, heads=2), "x, edges -> x"),
        (gnn.SAGEConv(8, 3, aggr="max"), "x, edges -> x"),
    ]
    x, edges, labels = torch.randn(20, 5), torch.randint(20, (2, 60)), torch.randint(3, (20,))

    def loss_of(model, device):
        return F.cross_entropy(model(x.to(device), edges.to(device)), labels.to(device))

    trains_as_on_the_cpu(gnn.Sequential("x, edges", layers), loss_of)


def test_torchmetrics_accumulates_and_computes():
    import torchmetrics as tm

    scores, labels = torch.randn(STEPS, 16, 4).softmax(-1), torch.randint(4, (STEPS, 16))
    kinds = tm.Accuracy, tm.F1Score, tm.AUROC, tm.ConfusionMatrix, tm.CalibrationError

    def epoch(metrics, device):
        metrics.reset()
        for batch in zip(scores, labels):
            metrics.update(*(x.to(device) for x in batch))
        return lazyxla.to_cpu(metrics.compute())

    metrics = tm.MetricCollection([kind("multiclass", num_classes=4) for kind in kinds])
    ours = metrics.clone().to("xla")
    for _ in range(2):
        epoch(ours, "xla")
    with counting() as cost:
        torch.testing.assert_close(epoch(ours, "xla"), epoch(metrics, "cpu"))
    assert (cost.compiles, cost.fallbacks) == (0, {})
