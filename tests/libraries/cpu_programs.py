"""Programs that ask for the CPU and never mention lazyxla. Each runs as `python cpu_programs.py FOLDER NAME ...`.

Each imports its library itself, because the order in which a library's modules come to import `torch_xla` matters.
"""

import copy
import importlib
import multiprocessing
import os
import sys

import torch
from launches import run_cases
from torch.utils.data import DataLoader, TensorDataset

ROWS = TensorDataset(torch.linspace(-1, 1, 16).reshape(8, 2), torch.linspace(0, 1, 8).reshape(8, 1))


def loss_of(model, batch):
    assert batch[0].is_cpu
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])


def epoch(model, optimizer, loader, backward):
    for batch in loader:
        optimizer.zero_grad()
        backward(loss_of(model, batch))
        optimizer.step()


def model_and_result():
    """A model, and the state that plain PyTorch gives it in one epoch."""
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    plain = copy.deepcopy(model)
    epoch(plain, torch.optim.SGD(plain.parameters(), 0.1), DataLoader(ROWS, 4), torch.Tensor.backward)
    return model, plain.state_dict()


def import_as_another_library_would():
    """Some do so before Lightning has been imported."""
    importlib.import_module("torch_xla")


def lightning(folder):
    import_as_another_library_would()
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model_and_result()[0]

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder, logger=False)
    trainer.fit(Task(), DataLoader(ROWS, 4))
    loaded = Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.model.state_dict(), model_and_result()[1])


def fabric(folder):
    import_as_another_library_would()
    from lightning import Fabric

    fabric, (model, result) = Fabric(accelerator="cpu"), model_and_result()
    prepared = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    epoch(*prepared, fabric.setup_dataloaders(DataLoader(ROWS, 4)), fabric.backward)
    torch.testing.assert_close(model.state_dict(), result)


def ignite(folder):
    import ignite.distributed as idist
    from ignite.engine import create_supervised_trainer

    assert (idist.backend(), idist.get_rank(), idist.get_world_size()) == (None, 0, 1)
    model, result = model_and_result()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    create_supervised_trainer(model, optimizer, torch.nn.MSELoss(), "cpu").run(DataLoader(ROWS, 4))
    torch.testing.assert_close(model.state_dict(), result)


def fork(folder):
    """Lightning forks its ranks in a notebook, where backward passes have often run before."""
    import_as_another_library_would()
    model_and_result()
    child = multiprocessing.get_context("fork").Process(target=model_and_result)
    child.start()
    child.join()
    assert child.exitcode == 0


def accelerate(folder):
    from accelerate import Accelerator

    accelerator, (model, result) = Accelerator(cpu=True), model_and_result()
    assert accelerator.num_processes == int(os.environ.get("WORLD_SIZE", 1))
    loader = DataLoader(ROWS, 4 // accelerator.num_processes)
    epoch(*accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader), accelerator.backward)
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder)
    torch.testing.assert_close(model.state_dict(), result)


def variables(folder):
    from accelerate import PartialState

    for name, value in ("ACCELERATE_USE_CPU", "true"), ("ACCELERATE_TORCH_DEVICE", "cpu"):
        PartialState._reset_state()
        os.environ[name] = value
        assert (PartialState().device.type, PartialState().distributed_type.value) == ("cpu", "NO")
        del os.environ[name]


def transformers(folder):
    import transformers as hf

    class Task(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model_and_result()[0]

        def forward(self, x, labels):
            return {"loss": loss_of(self.model, (x, labels)), "logits": self.model(x)}

    def build():
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        options = {"per_device_train_batch_size": 4 // ranks, "max_steps": 2, "save_steps": 1, "report_to": []}
        arguments = hf.TrainingArguments(folder, use_cpu=True, learning_rate=0.1, **options)
        assert arguments.parallel_mode.name == ("DISTRIBUTED" if ranks > 1 else "NOT_PARALLEL")
        return hf.Trainer(Task(), arguments, train_dataset=rows)

    rows = [{"x": x, "labels": y} for x, y in ROWS]
    trainer = build()
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    expected = trainer.model.model(ROWS.tensors[0][:7]).detach()
    torch.testing.assert_close(torch.from_numpy(trainer.predict(rows[:7]).predictions), expected)
    if trainer.args.world_size == 1:
        # A checkpoint that was written without lazyxla has no state for the device either.
        assert "xla" not in torch.load(f"{folder}/checkpoint-1/rng_state.pth", weights_only=False)
        resumed = build()
        resumed.train(resume_from_checkpoint=f"{folder}/checkpoint-1")
        torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict())


def run(name):
    globals()[name](os.path.join(sys.argv[1], name))
    assert "lazyxla" in sys.modules and not torch.xla.is_initialized()


if __name__ == "__main__":
    run_cases(sys.argv[2:], run)
