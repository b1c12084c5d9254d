"""The time to compile a stack of layers with its gradient: `FORM DEPTH`. Prints JSON.

`scan_layers` takes the layers as modules. `scan` takes their parameters already stacked.
"""

import json
import sys

import torch

import lazyxla
import torch_xla.debug.metrics as met


def main(form: str, depth: int) -> None:
    layers = [torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True).to("xla") for _ in range(depth)]
    x = torch.randn(4, 16, 64).to("xla")
    if form == "scan":
        stacked = torch.func.stack_module_state(layers)[0]
        lazyxla.sync()
        met.clear_all()
        y = lazyxla.scan(lambda h, state: (torch.func.functional_call(layers[0], state, h), None), x, stacked)[0]
    else:
        y = lazyxla.scan_layers(layers, x)
    y.square().mean().backward()
    lazyxla.sync(wait=True)
    print(json.dumps({"seconds": met.metric_data("CompileTime")[1] / 1e9}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
