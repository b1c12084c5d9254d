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


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
