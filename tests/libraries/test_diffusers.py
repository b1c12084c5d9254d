"""diffusers' pipelines, unchanged, with small models."""

import copy

import pytest
import torch
from harness import counting, run_python

import lazyxla
from lazyxla._engine.engine import engine

pytestmark = pytest.mark.libraries

SCHEDULERS = "DDIM DDPM PNDM EulerDiscrete EulerAncestralDiscrete DPMSolverMultistep UniPCMultistep HeunDiscrete LCM"
#: A scheduler's step has fewer ops than this, and each model more.
MODEL_SIZE = 250


@pytest.fixture(scope="module")
def diffusers():
    import diffusers

    return diffusers


def stable_diffusion(diffusers):
    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "block_out_channels": (8, 16),
    }
    sizes = {"layers_per_block": 1, "cross_attention_dim": 8, "norm_num_groups": 4, "attention_head_dim": 2}
    return diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(8, **blocks, **sizes),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, beta_schedule="scaled_linear"),
        **dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"]),
        requires_safety_checker=False,
    )


def flux(diffusers):
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(1, 16, None, 2, 2, axes_dims_rope=(2, 2, 4), **sizes),
        vae=diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        **dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"]),
    )


def on_both(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return copy.deepcopy(pipeline).to("xla"), pipeline


def same_images(pipelines, steps, **embeddings):
    """Compares the pipelines' images, and gives the cost of the first's."""
    images = []
    with counting() as cost:
        for each in pipelines:
            given = {name: x.to(each.device) for name, x in embeddings.items()}
            options = {"generator": torch.Generator().manual_seed(0), "output_type": "pt", "height": 8, "width": 8}
            images.append(each(num_inference_steps=steps, **options, **given).images.cpu())
    torch.testing.assert_close(*images)
    assert not cost.fallbacks
    return cost


def prompts():
    return dict(zip(["prompt_embeds", "negative_prompt_embeds"], torch.randn(2, 1, 5, 8)))


def models_compiled():
    return sum(len(entry.program.graph.ops) > MODEL_SIZE for entry in engine.programs._entries.values())


def test_a_pipeline_compiles_its_model_once(diffusers):
    pipelines, given = on_both(stable_diffusion(diffusers)), prompts()
    for name in SCHEDULERS.split():
        for each in pipelines:
            each.scheduler = getattr(diffusers, f"{name}Scheduler").from_config(
                each.scheduler.config, **{"skip_prk_steps": True} if name == "PNDM" else {}
            )
        same_images(pipelines, 5, **given)
        assert same_images(pipelines, 9, **given).compiles == 0, name
    assert models_compiled() == 2  # For integer timesteps, and for those that are floats.


def test_a_transformer_with_flow_matching_stops_compiling(diffusers):
    pipelines = on_both(flux(diffusers))
    given = {"prompt_embeds": torch.randn(1, 5, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    for steps in 3, 5, 6:
        same_images(pipelines, steps, **given)
    assert same_images(pipelines, 8, **given).compiles == 0 and models_compiled() == 1


def test_a_users_own_loop_needs_no_sync(diffusers):
    def sample(pipeline, steps):
        x, scheduler = start.to(pipeline.device), pipeline.scheduler
        scheduler.set_timesteps(steps)
        for t in scheduler.timesteps:
            with torch.no_grad():
                x = scheduler.step(pipeline.unet(x, t, text.to(x.device)).sample, t, x).prev_sample
        return x.cpu()

    pipelines, start, text = on_both(stable_diffusion(diffusers)), torch.randn(1, 4, 8, 8), torch.randn(1, 5, 8)
    sample(pipelines[0], 3)
    with counting() as cost:
        torch.testing.assert_close(*(sample(each, 6) for each in pipelines))
    assert (cost.compiles, models_compiled()) == (0, 1)


def test_flash_attention_and_a_compiled_model_give_the_same_images(diffusers):
    pipelines, given = on_both(stable_diffusion(diffusers)), prompts()
    pipelines[0].unet.enable_xla_flash_attention()
    same_images(pipelines, 2, **given)
    pipelines[0].unet.disable_xla_flash_attention()
    pipelines[0].unet = torch.compile(pipelines[0].unet, fullgraph=True)
    assert same_images(pipelines, 3, **given).counters["xla::call"] == 3


def test_a_training_step_stays_one_program(diffusers):
    unet = stable_diffusion(diffusers).unet.to("xla")
    optimizer, (x, text) = (
        torch.optim.SGD(unet.parameters()),
        lazyxla.to_device([torch.randn(1, 4, 8, 8), torch.randn(1, 5, 8)]),
    )
    with counting() as cost:
        unet(x, 7, text).sample.square().mean().backward()
        optimizer.step()
    assert (cost.executions, cost.fallbacks) == (1, {})


def test_a_pipeline_on_the_cpu_starts_no_platform():
    program = """
import diffusers, torch
from libraries.test_diffusers import prompts, stable_diffusion
stable_diffusion(diffusers)(**prompts(), num_inference_steps=2, output_type="pt")
assert diffusers.utils.is_torch_xla_available() and not torch.xla.is_initialized()
"""
    done = run_python("-c", program)
    assert done.returncode == 0, done.stderr
