"""Trains a small convolutional network on scikit-learn's digits, then shows what automatic padding saves."""

import os
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import trange

import lazyxla

EPOCHS, BATCH = 15, 64


def digits() -> list[Tensor]:
    """Training images, held-out images, and the labels of each."""
    images, labels = load_digits(return_X_y=True)
    images = images.reshape(-1, 1, 8, 8).astype("float32") / 16
    return [torch.as_tensor(part) for part in train_test_split(images, labels, random_state=0, stratify=labels)]


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(512, 10)),
    )


def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    with torch.no_grad():
        return (model.eval()(images.to("xla")).argmax(1) == labels.to("xla")).float().mean().item()


def train() -> None:
    images, held_out_images, labels, held_out_labels = digits()
    model = network().to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in (progress := trange(EPOCHS, desc="training on xla", unit="epoch")):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[rows].to("xla")), labels[rows].to("xla"))
            loss.backward()
            optimizer.step()  # The step runs here, as one XLA program.
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    print(f"held-out accuracy: {accuracy(model, held_out_images, held_out_labels):.1%}")
    print(f"compiles: {lazyxla.metrics.compiles()} for {lazyxla.metrics.executions()} programs run")
    print(f"fallbacks to the CPU: {lazyxla.metrics.fallbacks() or 'none'}")


def train_on_selected_rows(label: str, width: int, steps: int = 20) -> None:
    images, _, labels, _ = digits()
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    compiles, start = lazyxla.metrics.compiles(), time.perf_counter()
    for _ in range(steps):
        rows = torch.randint(len(images), (256,))
        x, y = images[rows].to("xla"), labels[rows].to("xla")
        inked = x.mean((1, 2, 3)) > 0.3
        optimizer.zero_grad()
        F.cross_entropy(model(x[inked]), y[inked]).backward()
        optimizer.step()
    lazyxla.wait()
    seconds, compiles = time.perf_counter() - start, lazyxla.metrics.compiles() - compiles
    print(f"  {label:27} {compiles:2} compiles, {seconds:.1f} s")


if __name__ == "__main__":
    torch.manual_seed(0)
    train()
    print("\n20 steps on the images that a mask selects, so that each batch has its own size:")
    train_on_selected_rows("as it is:", width=64)
    os.environ["LAZYXLA_AUTO_PADDING"] = "0"
    train_on_selected_rows("with automatic padding off:", width=65)  # Another width, to share no program.
