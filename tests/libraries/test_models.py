"""Transformers' models, unpatched, against the CPU. Those marked `pretrained` have their own command."""

import copy

import pytest
import torch
import transformers as hf
from harness import counting, slow

import lazyxla

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
CONFIGS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=100, **SMALL)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=100, num_key_value_heads=1, **SMALL)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2, decoder_start_token_id=0)
    ),
}
EXPERTS = {"vocab_size": 100, "num_key_value_heads": 1, "num_experts_per_tok": 2, **SMALL}
MIXTURES = {
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, **EXPERTS)),
    "qwen2_moe": lambda: hf.Qwen2MoeForCausalLM(
        hf.Qwen2MoeConfig(num_experts=6, moe_intermediate_size=16, shared_expert_intermediate_size=16, **EXPERTS)
    ),
}
PRETRAINED = """distilbert/distilbert-base-uncased distilbert/distilgpt2 microsoft/resnet-50 google/vit-base-patch16-224
google-t5/t5-small FacebookAI/roberta-base sentence-transformers/all-mpnet-base-v2 facebook/dinov2-small
openai/whisper-tiny facebook/wav2vec2-base-960h HuggingFaceTB/SmolLM2-135M-Instruct"""


def text(rows, length, is_padded=True):
    tokens, mask = torch.randint(3, 100, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
    mask[0, length // 2 :] = int(not is_padded)
    return {"input_ids": tokens, "attention_mask": mask}


def inputs_for(model):
    inputs = {
        "input_ids": lambda: text(2, 12),
        "pixel_values": lambda: {"pixel_values": torch.randn(2, 3, 224, 224)},
        "input_features": lambda: {"input_features": torch.randn(1, 80, 3000)},
        "input_values": lambda: {"input_values": torch.randn(1, 8000)},
    }[model.main_input_name]()
    rows = len(inputs[model.main_input_name])
    return inputs | ({"decoder_input_ids": torch.randint(100, (rows, 5))} if model.config.is_encoder_decoder else {})


def output_and_gradients(model, inputs):
    output = model(**inputs)[0]
    output.mul(torch.arange(output.shape[-1], device=output.device).sin()).tanh().mean().backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return output.detach(), gradients


def compare(cpu):
    """float64 is the judge: the device may be no further from it than a few times what the CPU's float32 is."""
    inputs, results = inputs_for(cpu.float().eval()), []
    for device, dtype in ("cpu", torch.float64), ("cpu", torch.float32), ("xla", torch.float32):
        moved = {key: x.to(device, dtype if x.is_floating_point() else None) for key, x in inputs.items()}
        with counting() as cost:
            output, gradients = lazyxla.to_cpu(output_and_gradients(copy.deepcopy(cpu).to(device, dtype), moved))
        results.append((output.double(), torch.cat(gradients).double()))
    assert cost.fallbacks == {}
    for exact, theirs, ours in zip(*results):
        assert (ours - exact).norm() <= 4 * (theirs - exact).norm() + 1e-6 * exact.norm()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_small_model_matches_the_cpu(name):
    compare(CONFIGS[name]())


@pytest.mark.optimized
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        *(pytest.param(x, marks=pytest.mark.pretrained) for x in PRETRAINED.split()),
    ],
)
def test_a_pretrained_model_matches_the_cpu(name):
    compare(hf.AutoModel.from_pretrained(name))


@pytest.mark.parametrize("name", ["bert", slow("gpt2"), slow("llama")])
def test_batches_of_changing_length_compile_at_most_six_times(name):
    cpu = CONFIGS[name]().eval()
    model = copy.deepcopy(cpu).to("xla")
    batches = [text(3, length, step % 3) for step, length in enumerate(torch.randint(2, 33, (50,)).tolist())]
    batches = [batch | {"labels": batch["input_ids"]} for batch in batches]

    def train(model, batches):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
        for batch in batches:
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    with counting() as cost:
        losses = train(model, lazyxla.distributed.DeviceLoader(batches, bounds={1: 32}))
    assert cost.compiles <= 6 and cost.fallbacks == {}, cost
    torch.testing.assert_close(losses, train(cpu, batches), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "balances"), [("mixtral", True), slow("qwen2_moe", False), slow("mixtral", False), slow("qwen2_moe", True)]
)
def test_a_mixture_of_experts_trains_as_one_program_a_step(name, balances):
    cpu, batches = MIXTURES[name](), torch.randint(3, 100, (4, 2, 9))
    model = copy.deepcopy(cpu).to("xla")

    def step(model, tokens):
        model.zero_grad()
        tokens = tokens.to(model.device)
        loss = model(tokens, labels=tokens, output_router_logits=balances).loss
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return loss, [p.grad for p in model.parameters()]

    for number, tokens in enumerate(batches):
        with counting() as cost:
            got = step(model, tokens)
        assert number < 2 or (cost.compiles, cost.executions) == (0, 1), cost
        assert cost.fallbacks == {} and {"SizeRead", "aten::_local_scalar_dense"}.isdisjoint(cost.counters)
        assert cost.counters["xla::_grouped_mm"] == 6
        torch.testing.assert_close(lazyxla.to_cpu(got), step(cpu, tokens))


@pytest.mark.parametrize("name", [slow("mixtral"), slow("qwen2_moe")])
def test_a_mixture_of_experts_generates_the_cpus_tokens(name):
    cpu, prompt = MIXTURES[name]().eval(), text(1, 5, is_padded=False)
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    with counting() as cost:
        tokens = copy.deepcopy(cpu).to("xla").generate(**lazyxla.to_device(prompt), **options).tolist()
    assert tokens == cpu.generate(**prompt, **options).tolist() and cost.fallbacks == {}


def load_gpt2(name):
    return CONFIGS[name]() if name in CONFIGS else hf.AutoModelForCausalLM.from_pretrained(name)


@pytest.mark.parametrize("name", ["gpt2", "llama", pytest.param("distilbert/distilgpt2", marks=pytest.mark.pretrained)])
def test_greedy_generation_gives_the_cpus_tokens_and_a_static_cache_stops_compiling(name):
    cpu, prompt = load_gpt2(name).eval(), text(1, 5, is_padded=False)
    model = copy.deepcopy(cpu).to("xla")

    def compiles(count, cache):
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "cache_implementation": cache}
        with counting() as cost:
            tokens = model.generate(**lazyxla.to_device(prompt), **options).tolist()
        assert tokens == cpu.generate(**prompt, **options).tolist() and cost.fallbacks == {}
        return cost.compiles

    compiles(3, None)
    assert compiles(6, "static") >= compiles(24, "static")


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {}), slow("llama", {"num_beams": 2}), slow("t5", {"repetition_penalty": 1.2}), slow("mixtral", {})],
)
def test_generation_with_the_default_cache_stops_compiling(name, options):
    cpu = (CONFIGS | MIXTURES)[name]().eval()
    model, options = copy.deepcopy(cpu).to("xla"), options | {"max_new_tokens": 9, "min_new_tokens": 9}
    for length in 5, 11, 7, 9:
        prompt = text(1, length, is_padded=False)
        with counting() as cost:
            tokens = model.generate(**lazyxla.to_device(prompt), **options).tolist()
        assert tokens == cpu.generate(**prompt, **options).tolist()
    assert (cost.compiles, cost.fallbacks) == (0, {})


def test_a_saved_model_keeps_tied_weights_and_changes_mode_on_the_device(tmp_path):
    model = CONFIGS["gpt2"]().to("xla")
    model.lm_head.weight.data.mul_(2)
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to("xla").train().eval()
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(*lazyxla.to_cpu([loaded.state_dict(), model.state_dict()]), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["llama", slow("bert")])
def test_a_step_with_an_attention_mask_is_captured(name):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        return loss.item() if loss.is_cpu else loss

    cpu = CONFIGS[name]().eval()
    model, captured = copy.deepcopy(cpu).to("xla"), lazyxla.capture(step)
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, cpu))
    with counting() as cost:
        for batch in [text(2, 6, is_padded=at == 4) for at in range(6)]:
            loss = captured(model, ours, lazyxla.to_device(batch))
            assert loss.item() == pytest.approx(step(cpu, theirs, batch), rel=1e-5)
    assert cost.counters["CaptureReplay"] == 3
