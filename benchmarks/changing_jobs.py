"""Library calls whose shapes change, on the CPU or on whichever `torch_xla` is installed: `DEVICE JOB [SECONDS]`.

Prints JSON for the whole job from a cold start, and then for a round on new inputs at each further line of input.
A turn that takes more than SECONDS is cut short, and says so.
"""

import contextlib
import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import transformers
from torch import nn

_WORDS = """the a this that film story plot actor scene music ending director was is seems never always rather very
quite too good bad dull moving clever slow wonderful predictable and but although because , it we I loved hated watched
enjoyed expected more less of with without about""".split()  # noqa: SIM905

#: Does one turn, which is the cold one if its argument is true. Yields a result after each piece of the work.
Job = Callable[[bool], Iterator[float]]


def sentence() -> str:
    """Lengths are log-normal, as in real text: half have 13 to 30 words, and none more than 100."""
    return " ".join(random.choices(_WORDS, k=min(max(round(random.lognormvariate(3, 0.6)), 3), 100)))


def generate(device: str) -> Job:
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)

    def turn(is_cold: bool) -> Iterator[float]:
        for _ in range(10 if is_cold else 2):
            prompt = torch.tensor([random.choices(range(1000, 5000), k=random.randint(5, 100))]).to(device)
            options = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False, "pad_token_id": 0}
            yield sum(model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()[0])

    return turn


def trainer(device: str) -> Job:
    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "lr_scheduler_type": "constant"}
    if device == "xla" and "lazyxla" not in sys.modules:
        options["optim"] = "adamw_torch"  # PyTorch/XLA refuses the default, which is fused.
    job = transformers.Trainer(
        model,
        transformers.TrainingArguments(tempfile.mkdtemp(), num_train_epochs=1, use_cpu=device == "cpu", **options),
        transformers.DataCollatorWithPadding(tokenizer),
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()},
    )
    texts = random.Random(0)  # `Trainer` seeds the global generator at each call.

    def examples(batches: int) -> list[dict[str, object]]:
        random.seed(texts.random())
        lines = [sentence() for _ in range(8 * batches)]
        return [{**tokenizer(line), "label": int("good" in line)} for line in lines]

    def turn(is_cold: bool) -> Iterator[float]:
        job.train_dataset, held_out = examples(100 if is_cold else 10), examples(20 if is_cold else 2)
        job.train()
        yield job.evaluate(held_out)["eval_loss"]

    return turn


def pipeline(device: str) -> Job:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify = transformers.pipeline("text-classification", name, device=torch.device(device))

    def turn(is_cold: bool) -> Iterator[float]:
        for _ in range(200 if is_cold else 50):
            yield classify(sentence())[0]["score"]

    return turn


class GraphNetwork(nn.Module):
    """Three layers of mean aggregation, as in GraphSAGE."""

    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.own, self.neighbours = (nn.ModuleList(nn.Linear(width, width) for _ in range(3)) for _ in range(2))
        self.head = nn.Linear(width, 10)

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        source, target = edges
        degree = x.new_zeros(len(x)).index_add(0, target, x.new_ones(len(target))).clamp(min=1)
        for own, neighbours in zip(self.own, self.neighbours):
            total = torch.zeros_like(x).index_add(0, target, x.index_select(0, source))
            x = (own(x) + neighbours(total / degree[:, None])).relu()
        return self.head(x)


def graphs(device: str) -> Job:
    model = GraphNetwork().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def turn(is_cold: bool) -> Iterator[float]:
        for _ in range(200 if is_cold else 40):
            nodes = random.randint(2000, 8000)
            edges = torch.randint(nodes, (2, round(nodes * random.uniform(4, 6))))
            x, edges, labels = (
                each.to(device) for each in (torch.randn(nodes, 128), edges, torch.randint(10, (nodes,)))
            )
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x, edges), labels)
            loss.backward()
            optimizer.step()
            if device == "xla":
                sys.modules["torch_xla"].sync()
            yield loss.item()

    return turn


JOBS = {job.__name__: job for job in (generate, trainer, pipeline, graphs)}


def main(device: str, name: str, seconds: str = "inf") -> None:
    if device == "xla":
        import torch_xla.debug.metrics as met

    def compiles() -> int:
        return (met.metric_data("CompileTime") or [0])[0] if device == "xla" else 0

    def stop_if_late(*_: object) -> None:
        if time.perf_counter() - start > float(seconds):
            raise TimeoutError

    random.seed(0)
    torch.manual_seed(0)
    turn = JOBS[name](device)
    if seconds != "inf":
        nn.modules.module.register_module_forward_pre_hook(stop_if_late)
    for _, is_cold in zip(sys.stdin, itertools.chain([True], itertools.repeat(False))):
        start, before, results, is_whole = time.perf_counter(), compiles(), [], False
        with contextlib.suppress(TimeoutError), contextlib.redirect_stdout(sys.stderr):
            results += turn(is_cold)
            is_whole = True
        found = {"seconds": time.perf_counter() - start, "compiles": compiles() - before}
        print(json.dumps(found | {"results": results, "is_whole": is_whole}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
