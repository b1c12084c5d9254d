"""A transformer encoder on batches of changing size and length: `bounded`, beside padding by hand. Prints JSON."""

import json
import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lazyxla

WIDTH, ROWS, LENGTH, WORDS = 256, 16, 128, 1000
WARM_UP, BATCHES = 4, 50


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, words: Tensor, tags: Tensor, padding: Tensor | None = None) -> Tensor:
        x = self.words(words) + self.places(torch.arange(words.shape[1], device=words.device))
        scores = self.head(self.encoder(x, src_key_padding_mask=padding))
        return F.cross_entropy(scores.flatten(0, 1), tags.flatten())


def by_hand(words: Tensor, tags: Tensor) -> list[Tensor]:
    rows, length = words.shape
    widths = (0, LENGTH - length, 0, ROWS - rows)
    padding = (torch.arange(LENGTH) >= length).expand(ROWS, LENGTH)
    return lazyxla.to_device([F.pad(words, widths), F.pad(tags, widths, value=-100), padding])


PREPARE: dict[str, Any] = {
    "eager": lambda words, tags: (words, tags),
    "bounded": lambda words, tags: lazyxla.bounded((words, tags), (0, 1), (ROWS, LENGTH)),
    "by_hand": by_hand,
}


def measure(mode: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model = Tagger().to("cpu" if mode == "eager" else "xla")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    shapes = [(int(torch.randint(1, ROWS + 1, ())), int(torch.randint(1, LENGTH + 1, ()))) for _ in range(BATCHES)]
    losses = []
    for index, batch in enumerate([(torch.randint(WORDS, shape), torch.randint(10, shape)) for shape in shapes]):
        if index == WARM_UP:
            lazyxla.wait()
            start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(*PREPARE[mode](*batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    lazyxla.wait()
    return {
        "step_ms": (time.perf_counter() - start) / (BATCHES - WARM_UP) * 1e3,
        "compiles": lazyxla.metrics.compiles(),
        "losses": [loss.item() for loss in losses],
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
