"""Small models whose sizes change from call to call. Each is a function of one size, and launches nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Call = Callable[[int], Any]

VOCABULARY, WIDTH, HEADS, BATCH, LONGEST = 50, 32, 4, 3, 8192


def _tokens(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.int64, device="xla")


def _values(*shape: int) -> Tensor:
    return torch.ones(shape, device="xla")


def _gradients(loss: Tensor, model: nn.Module) -> Any:
    return torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def _decoder(family: str) -> Any:
    import transformers

    common = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
    if family == "gpt2":
        config = transformers.GPT2Config(n_layer=2, n_embd=WIDTH, n_head=HEADS, n_positions=LONGEST, **common)
        return transformers.GPT2LMHeadModel(config).eval().to("xla")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": HEADS, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, max_position_embeddings=LONGEST, **sizes, **common)
    return transformers.LlamaForCausalLM(config).eval().to("xla")


def prefill(family: str) -> Call:
    model = _decoder(family)
    return torch.no_grad()(lambda n: model(_tokens(BATCH, n), use_cache=True))


def decoding(family: str) -> Call:
    """One token after `n` others, with logits processors, and with the cache reordered as in a beam search."""
    import transformers

    model = _decoder(family)
    heads = getattr(model.config, "num_key_value_heads", HEADS)
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.2),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(10),
            transformers.TopPLogitsWarper(0.9),
        ]
    )

    @torch.no_grad()
    def call(n: int) -> Any:
        cache, tokens = transformers.DynamicCache(), _tokens(BATCH, n + 1)
        for layer in range(2):
            cache.update(*(_values(BATCH, heads, n, WIDTH // HEADS) for _ in "kv"), layer)
        mask = torch.ones(BATCH, 1, 1, n + 1, dtype=torch.bool, device="xla")
        logits = model(tokens[:, -1:], attention_mask=mask, past_key_values=cache).logits
        best = processors(tokens, logits[:, -1]).log_softmax(-1).flatten().topk(BATCH).indices
        beams = best // VOCABULARY
        cache.reorder_cache(beams)
        kept = torch.take_along_dim(tokens, beams[:, None], 0)
        return cache, torch.cat([kept, (best % VOCABULARY)[:, None]], -1)

    return call


def bert() -> Call:
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_attention_heads": HEADS, "vocab_size": VOCABULARY}
    config = transformers.BertConfig(num_hidden_layers=2, max_position_embeddings=LONGEST, **sizes)
    model = transformers.BertForMaskedLM(config).train().to("xla")
    return lambda n: _gradients(model(_tokens(BATCH, n), labels=_tokens(BATCH, n)).loss, model)


def t5() -> Call:
    import transformers

    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_heads": HEADS, "vocab_size": VOCABULARY}
    config = transformers.T5Config(num_layers=2, **sizes)
    model = transformers.T5ForConditionalGeneration(config).train().to("xla")

    def call(n: int) -> Any:
        targets = _tokens(BATCH, n + 7)
        return _gradients(model(_tokens(BATCH, n), decoder_input_ids=targets, labels=targets).loss, model)

    return call


def convolutional() -> Call:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    model = nn.Sequential(*block(3, 8), nn.MaxPool2d(2), *block(8, 6), nn.AvgPool2d(2), nn.Upsample(scale_factor=2))
    model.to("xla")

    def call(n: int) -> Any:
        image = _values(2, 3, 4 * n, 60)
        return _gradients(F.interpolate(model(image), image.shape[2:], mode="bilinear").square().mean(), model)

    return call


def graph_network() -> Call:
    model = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2)).to("xla")

    def call(n: int) -> Any:
        x, (source, target), graph = _values(n, WIDTH), _tokens(2, 3 * n + 1), _tokens(n)
        degree = x.new_zeros(n).scatter_add_(0, target, x.new_ones(len(target))).clamp(min=1)
        for layer in model:
            x = (torch.zeros_like(x).index_add_(0, target, layer(x)[source]) / degree[:, None]).relu()
        pooled = x.new_zeros(BATCH, WIDTH).scatter_reduce(0, graph[:, None].expand_as(x), x, "amax")
        return _gradients(pooled.sum(), model)

    return call


def lstm() -> Call:
    model = nn.LSTM(10, WIDTH, num_layers=2, batch_first=True, bidirectional=True).to("xla")
    return lambda n: _gradients(model(_values(BATCH, n, 10))[0][:, -1].sum(), model)


def ctc() -> Call:
    model = nn.Linear(10, VOCABULARY).to("xla")

    def call(n: int) -> Any:
        log_probs = model(_values(2 * n + 5, BATCH, 10)).log_softmax(-1)
        return _gradients(F.ctc_loss(log_probs, _tokens(BATCH, n), _tokens(BATCH), _tokens(BATCH)), model)

    return call


MODELS: dict[str, Callable[[], Call]] = {
    **{
        f"{family} {stage.__name__}": partial(stage, family)
        for family in ("gpt2", "llama")
        for stage in (prefill, decoding)
    },
    **{make.__name__.replace("_", " "): make for make in (bert, t5, convolutional, graph_network, lstm, ctc)},
}
