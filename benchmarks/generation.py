"""Greedy generation with distilgpt2, from cold and then warm beside eager PyTorch: `CACHE TOKENS`. Prints JSON."""

import copy
import json
import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import lazyxla

NAME = "distilbert/distilgpt2"


def main(cache: str, count: int) -> None:
    models = {"cpu": AutoModelForCausalLM.from_pretrained(NAME)}
    models["xla"] = copy.deepcopy(models["cpu"]).to("xla")
    prompt, tokens = AutoTokenizer.from_pretrained(NAME)("The compiler looked at the", return_tensors="pt"), {}

    def seconds(device: str) -> float:
        began, inputs = time.perf_counter(), {key: x.to(device) for key, x in prompt.items()}
        options = {"max_new_tokens": count, "do_sample": False, "cache_implementation": cache}
        tokens[device] = models[device].generate(**inputs, **options).tolist()
        return time.perf_counter() - began

    cold = seconds("xla")
    rounds = [{"eager_ms": seconds("cpu") / count * 1e3, "ours_ms": seconds("xla") / count * 1e3} for _ in range(5)]
    assert tokens["xla"] == tokens["cpu"] and len(tokens["cpu"][0]) == prompt["input_ids"].shape[1] + count
    print(json.dumps({"cold_s": cold, "compiles": lazyxla.metrics.compiles(), "rounds": rounds}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
