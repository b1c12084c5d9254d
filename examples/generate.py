"""Generates text on the xla device.

pip install transformers
python examples/generate.py [PROMPT...]
"""

import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import lazyxla

NAME = "distilbert/distilgpt2"

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME).to("xla")
prompts = sys.argv[1:] or [
    "The best way to learn a language is",
    "My cat",
    "Once upon a time",
    "The compiler said that",
]
for text in prompts:
    start, compiles = time.perf_counter(), lazyxla.metrics.compiles()
    # The cache grows with each token, and each prompt has its own length. The compiles stop all the same.
    tokens = model.generate(**tokenizer(text, return_tensors="pt").to("xla"), max_new_tokens=32, do_sample=False)
    print(tokenizer.decode(tokens[0]))
    print(f"{time.perf_counter() - start:.1f} s, {lazyxla.metrics.compiles() - compiles} compiles\n")
