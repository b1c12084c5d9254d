"""Trainer and Accelerate keep state for the whole process, so each runs as `python programs.py NAME FOLDER ...`."""

import copy
import sys

import torch
import transformers as hf
from accelerate import Accelerator

import lazyxla
import torch_xla


def classifier(name=None, **options):
    torch.manual_seed(0)
    if name:
        return hf.AutoModelForSequenceClassification.from_pretrained(name, **options)
    config = hf.DistilBertConfig(vocab_size=50, dim=32, n_layers=1, n_heads=2, hidden_dim=48, **options)
    return hf.DistilBertForSequenceClassification(config)


def examples(count):
    tokens = torch.randint(3, 50, (count, 10), generator=torch.Generator().manual_seed(count))
    tokens[:, 1] = tokens[:, 1] % 2 + 3
    return [{"input_ids": row, "attention_mask": (torch.arange(10) < 8).long(), "labels": row[1] - 3} for row in tokens]


class Compiles(hf.TrainerCallback):
    def __init__(self):
        self.after_step = []

    def on_step_end(self, *args, **kwargs):
        self.after_step.append(lazyxla.metrics.compiles())


def trainer(folder, precision, name=None):
    def build(counter):
        every = {"logging_steps": 4, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 8}
        arguments = hf.TrainingArguments(
            folder,
            max_steps=16,
            learning_rate=1e-4 if name else 1e-2,
            bf16=precision == "bfloat16",
            report_to=[],
            **every,
        )
        model = classifier(name)
        model.classifier.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
        return hf.Trainer(model, arguments, train_dataset=examples(64), eval_dataset=examples(16), callbacks=[counter])

    counter, dtypes = Compiles(), set()
    whole = build(counter)
    whole.train()
    losses = [entry["eval_loss"] for entry in whole.state.log_history if "eval_loss" in entry]
    assert whole.model.device.type == "xla" and losses[-1] < losses[0], losses
    assert dtypes == {getattr(torch, precision)}, dtypes
    assert counter.after_step[-1] == counter.after_step[8] and not lazyxla.metrics.fallbacks(), counter.after_step
    resumed = build(Compiles())
    resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-8")
    torch.testing.assert_close(*lazyxla.to_cpu([resumed.model.state_dict(), whole.model.state_dict()]))
    print("passed", counter.after_step)


def reviews(count, name):
    """Sentences for a pretrained model, and for the small one tokens of the same form."""
    if not name:
        return examples(count)
    things, verdicts = ["film", "plot", "cast", "music", "ending"], ["awful", "great", "dull", "lovely", "bad", "good"]
    texts = [f"the {things[row % 5]} was {'very ' * (row % 7 % 3)}{verdicts[row % 6]}" for row in range(count)]
    tokens = hf.AutoTokenizer.from_pretrained(name)(texts, padding="max_length", max_length=10)
    return [
        {key: tokens[key][row] for key in ("input_ids", "attention_mask")} | {"labels": row % 2} for row in range(count)
    ]


def predictions(folder, name=None):
    """The run on the CPU is first, so the device must also work in a process that has asked for the CPU before."""

    def accuracy(outcome):
        return {"rows": len(outcome.label_ids), "accuracy": (outcome.predictions.argmax(1) == outcome.label_ids).mean()}

    def run(device):
        arguments = hf.TrainingArguments(
            folder,
            use_cpu=device == "cpu",
            num_train_epochs=2,
            gradient_accumulation_steps=2,
            learning_rate=5e-5 if name else 1e-3,
            save_strategy="no",
            report_to=[],
        )
        model = classifier(name, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
        trainer = hf.Trainer(model, arguments, train_dataset=reviews(72, name), compute_metrics=accuracy)
        loss = trainer.train().training_loss
        metrics, predicted = trainer.evaluate(reviews(21, name)), trainer.predict(reviews(100, name))
        assert model.device.type == device and (metrics["eval_rows"], len(predicted.predictions)) == (21, 100)
        metrics |= predicted.metrics
        exact = [
            metrics["eval_accuracy"],
            metrics["test_accuracy"],
            predicted.label_ids.tolist(),
            trainer.state.global_step,
        ]
        return (
            exact,
            torch.tensor([loss, metrics["eval_loss"], metrics["test_loss"]]),
            torch.tensor(predicted.predictions),
        )

    (exact, *close), (our_exact, *our_close) = run("cpu"), run("xla")
    assert our_exact == exact and not lazyxla.metrics.fallbacks()
    torch.testing.assert_close(our_close, close)
    print("passed")


def _accelerated(rank, folder, precision):
    accelerator = Accelerator(mixed_precision={"float32": "no", "bfloat16": "bf16"}[precision])
    cpu = classifier(dropout=0, attention_dropout=0, seq_classif_dropout=0)
    model, rows = copy.deepcopy(cpu), examples(48)
    loader = torch.utils.data.DataLoader(rows, 8 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), loader)

    def epoch(model, optimizer, batches, backward, clip):
        for batch in batches:
            backward(model(**batch).loss)
            clip(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    epoch(model, optimizer, loader, accelerator.backward, accelerator.clip_grad_norm_)
    if precision == "float32":
        plain = torch.optim.SGD(cpu.parameters(), 0.1, 0.9), torch.utils.data.DataLoader(rows, 8)
        epoch(cpu, *plain, torch.Tensor.backward, torch.nn.utils.clip_grad_norm_)
        torch.testing.assert_close(lazyxla.to_cpu(model.state_dict()), cpu.state_dict())
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    compiles = lazyxla.metrics.compiles()
    epoch(model, optimizer, loader, accelerator.backward, accelerator.clip_grad_norm_)
    assert lazyxla.metrics.compiles() == compiles and not lazyxla.metrics.fallbacks()
    straight = lazyxla.to_cpu(model.state_dict())
    accelerator.load_state(folder)
    epoch(model, optimizer, loader, accelerator.backward, accelerator.clip_grad_norm_)
    torch.testing.assert_close(lazyxla.to_cpu(model.state_dict()), straight)
    with torch.no_grad():
        labels = [accelerator.gather_for_metrics((model.eval()(**x).logits, x["labels"]))[1] for x in loader]
    assert torch.cat(labels).tolist() == [int(row["labels"]) for row in rows]
    print("passed", accelerator.device, accelerator.num_processes)


def accelerate(*args):
    torch_xla.launch(_accelerated, args)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.arange(self.count))


def _positions(rank, folder):
    accelerator = Accelerator(gradient_accumulation_steps=4)

    def prepare(rows, **options):
        loader = torch.utils.data.DataLoader(rows, 4 // accelerator.num_processes)
        return accelerator.prepare_data_loader(loader, **options)

    def check_pass(loader, count, between=lambda: None):
        seen, stepped, last = [], [], (count - 1) // 4
        accelerator.step = 0
        for index, x in enumerate(loader):
            assert x.device.type == "xla"
            between()
            assert accelerator.gradient_state.end_of_dataloader == (index == last)
            with accelerator.accumulate():
                stepped += [index] * accelerator.sync_gradients
            seen += accelerator.gather_for_metrics(x).tolist()
        assert seen == list(range(count)) and stepped == sorted({*range(3, last, 4), last}), (count, seen, stepped)

    for count in 1, 4, 7, 32, 37, 101:
        check_pass(prepare(torch.arange(count)), count)
    for count in 8, 43:
        # With this option rank 0 reads the stream, and the loader itself calls collectives.
        check_pass(prepare(Stream(count), device_placement=True), count)
    outer, inner = prepare(torch.arange(43)), prepare(torch.arange(6))
    for _ in outer:
        break
    check_pass(outer, 43)
    check_pass(outer, 43, lambda: list(inner))
    assert not accelerator.gradient_state.in_dataloader
    skipped = [accelerator.gather_for_metrics(x) for x in accelerator.skip_first_batches(outer, 9)]
    assert torch.cat(skipped).tolist() == list(range(36, 43))

    rows, model = examples(21), classifier().eval()
    expected = model(**torch.utils.data.default_collate(rows)).logits.detach()
    trainer = hf.Trainer(model, hf.TrainingArguments(folder, per_device_eval_batch_size=4, report_to=[]))
    torch.testing.assert_close(torch.tensor(trainer.predict(rows).predictions), expected)
    print("passed")


def positions(*args):
    torch_xla.launch(_positions, args)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
