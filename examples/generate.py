"""Generates text on the xla device.

pip install transformers
python examples/generate.py [PROMPT]
"""

import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import lazyxla

NAME = "distilbert/distilgpt2"

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME).to("xla")
prompt = tokenizer(" ".join(sys.argv[1:]) or "The best way to learn a language is", return_tensors="pt").to("xla")
for attempt in ("cold", "warm"):
    start, compiles = time.perf_counter(), lazyxla.metrics.compiles()
    # The default cache grows with each token, and each size would compile.
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False, cache_implementation="static")
    print(tokenizer.decode(tokens[0]))
    print(f"{attempt}: {time.perf_counter() - start:.1f} s, {lazyxla.metrics.compiles() - compiles} compiles\n")
