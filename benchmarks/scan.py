"""The time to compile `scan_layers` with its gradient, for the given number of layers. Prints JSON."""

import json
import sys

import torch

import lazyxla
import torch_xla.debug.metrics as met


def main(depth: int) -> None:
    layers = [torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).to("xla") for _ in range(depth)]
    x = torch.randn(4, 16, 64).to("xla")
    lazyxla.scan_layers(layers, x).square().mean().backward()
    lazyxla.sync(wait=True)
    print(json.dumps({"seconds": met.metric_data("CompileTime")[1] / 1e9}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
