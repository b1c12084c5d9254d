"""Lightning and Fabric with `accelerator="tpu"`, beside the CPU. Run as `python lightning_programs.py FOLDER NAME ...`.

Nothing here imports lazyxla before Lightning does. With several devices Lightning forks, so this process must never
use the device itself, and what the ranks find comes back in files.
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from launches import run_cases
from lightning.pytorch.callbacks import DeviceStatsMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = int(os.environ["CPU_NUM_DEVICES"])
BATCH = 8
_noise = torch.Generator().manual_seed(0)
ROWS = TensorDataset(torch.randn(64, 6, generator=_noise), torch.randint(3, (64,), generator=_noise))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 3))


def loader(ranks):
    """The ranks' batches together are the batch of one process, since the sampler deals the rows out in turn."""
    sampler = DistributedSampler(ROWS, *place(ranks), shuffle=False)
    return DataLoader(ROWS, batch_size=BATCH // ranks, sampler=sampler)


def place(ranks):
    return (ranks, sys.modules["torch_xla"].runtime.global_ordinal()) if ranks > 1 else (1, 0)


def costs():
    metrics = sys.modules["lazyxla"].metrics
    return metrics.compiles(), metrics.fallbacks()


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def loss(self, batch):
        assert batch[0].device.type == self.device.type == self.trainer.strategy.root_device.type
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=False)
        return loss

    def validation_step(self, batch):
        self.log("validation", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        return self.net(batch[0])

    def train_dataloader(self):
        return loader(self.trainer.world_size)

    val_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class StopsCompiling(lightning.Callback):
    """Two epochs have met every graph."""

    def on_train_epoch_start(self, trainer, task):
        if trainer.current_epoch == 2:
            self.warm = costs()

    def on_train_end(self, trainer, task):
        assert task.device.type == "xla" and costs() == self.warm == (self.warm[0], {})


def trainer_on(accelerator, folder, epochs, callbacks=(), **options):
    options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2, "logger": False} | options
    return lightning.Trainer(
        accelerator=accelerator,
        max_epochs=epochs,
        default_root_dir=folder / accelerator,
        callbacks=[ModelCheckpoint(folder / accelerator, monitor="validation", save_last=True), *callbacks],
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fitted(trainer, **options):
    task = Task()
    trainer.fit(task, **options)
    return {name: x.cpu() for name, x in task.state_dict().items()}, trainer.callback_metrics["validation"].cpu()


def fit_and_resume(folder):
    trainer = trainer_on("tpu", folder, 4, [StopsCompiling()])
    assert trainer.num_devices == RANKS
    torch.testing.assert_close(fitted(trainer), fitted(trainer_on("cpu", folder, 4)))
    expected = fitted(trainer_on("cpu", folder / "whole", 5))
    last = folder / "tpu" / "last.ckpt"
    for accelerator in "tpu", "cpu":
        torch.testing.assert_close(fitted(trainer_on(accelerator, folder / "resumed", 5), ckpt_path=last), expected)


def validate_and_monitor(folder):
    ours, theirs = (trainer_on(name, folder, 1).validate(Task(), verbose=False) for name in ("tpu", "cpu"))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    logger = CSVLogger(folder, version=0)
    options = {"logger": logger, "log_every_n_steps": 1, "gradient_clip_algorithm": "value"}
    ours = fitted(trainer_on("tpu", folder, 1, [DeviceStatsMonitor()], **options))
    assert "avg. free memory" in Path(logger.log_dir, "metrics.csv").read_text()
    torch.testing.assert_close(ours, fitted(trainer_on("cpu", folder, 1, gradient_clip_algorithm="value")))


def predict(folder):
    ours, theirs = (trainer_on(name, folder, 1, devices=1).predict(Task()) for name in ("tpu", "cpu"))
    torch.testing.assert_close(ours, theirs, check_device=False)


def bfloat16(folder):
    """The CPU platform stays exact under Lightning's `XLA_USE_BF16`, so this takes a TPU's forms of the ops."""
    from plugins.forms import forms_of

    with forms_of("tpu"):
        ours = fitted(trainer_on("tpu", folder, 1, precision="bf16-true"))
    exact = fitted(trainer_on("cpu", folder, 1))
    assert 1e-5 < abs(ours[1] - exact[1]) < 1e-2 and "XLA_USE_BF16" not in os.environ


def _train_with_fabric(fabric, path, resumes=False):
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    state = {"model": model, "optimizer": optimizer, "steps": 0}
    if resumes:
        fabric.load(path, state)
    batches = fabric.setup_dataloaders(loader(fabric.world_size), use_distributed_sampler=False)
    is_on_xla, counts = fabric.device.type == "xla", []
    for _ in range(3):
        for index, (x, y) in enumerate(batches):
            loss = nn.functional.cross_entropy(model(x), y)
            fabric.backward(loss)
            if index % 2:
                if RANKS == 1:  # On several, Fabric would clip each rank's gradients before it averages them.
                    fabric.clip_gradients(model, optimizer, max_norm=0.3)
                optimizer.step()
                optimizer.zero_grad()
                state["steps"] += 1
        mean = fabric.all_reduce(loss.detach(), reduce_op="mean")
        counts.append(costs())
    assert not is_on_xla or counts[1] == counts[2] == (counts[1][0], {})
    assert fabric.all_gather(torch.tensor(fabric.global_rank)).flatten().tolist() == list(range(fabric.world_size))
    assert fabric.broadcast(f"from {fabric.global_rank}") == "from 0"
    fabric.save(path, state)
    return {name: x.cpu() for name, x in model.state_dict().items()}, mean.cpu(), state["steps"]


def fabric(folder):
    for resumes in False, True:
        ours, theirs = (
            lightning.Fabric(accelerator=name).launch(_train_with_fabric, folder / f"{name}.ckpt", resumes)
            for name in ("tpu", "cpu")
        )
        torch.testing.assert_close(ours, theirs)


def _train_sharded(fabric):
    model = fabric.setup_module(network())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.01))
    for x, y in fabric.setup_dataloaders(loader(fabric.world_size), use_distributed_sampler=False):
        fabric.backward(nn.functional.cross_entropy(model(x), y))
        fabric.clip_gradients(model, optimizer, max_norm=0.3)
        optimizer.step()
        optimizer.zero_grad()
    return model(fabric.to_device(ROWS.tensors[0])).detach().cpu()


def sharded(folder):
    ours = lightning.Fabric(accelerator="tpu", strategy="xla_fsdp").launch(_train_sharded)
    torch.testing.assert_close(ours, lightning.Fabric(accelerator="cpu").launch(_train_sharded))


if __name__ == "__main__":
    run_cases(sys.argv[2:], lambda name: globals()[name](Path(sys.argv[1], name)))
