"""PyTorch's own distributed APIs on real processes, compared with gloo's CPU ranks."""

from pathlib import Path

import pytest
from harness import cases, run_script
from launches import Launch


def launch(ranks):
    def run(names, folder):
        return run_script(Path(__file__).with_name("native.py"), *names, CPU_NUM_DEVICES=ranks, FOLDER=folder)

    return Launch(f"{ranks}-native", ranks, run)


TWO, FOUR = launch(2), launch(4)
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "case",
    [
        *cases(TWO, "rings messages_out_of_order messages_from_anyone objects messages_with_bad_values channels"),
        *cases(
            TWO,
            "methods_of_a_group coalesced_calls ways_to_start ddp_with_unused_parameters meshes saved_dtensors fsdp2",
        ),
        *cases(TWO, "two_stages messages_of_a_gpu ddp_with_device_ids ddp_with_a_static_graph ddp_with_hooks", SLOW),
        *cases(TWO, "random_dtensors ddp_with_uneven_inputs pipelines fsdp2_offloads fsdp1_in_bfloat16", SLOW),
        *cases(TWO, "ddp_with_sparse_gradients ddp_under_compile polled_and_stale_messages", SLOW),
        *cases(TWO, "functional_collectives redistribution tensor_parallel sequence_and_loss_parallel", SLOW),
        *cases(TWO, "fsdp2_optimizers fsdp2_in_bfloat16 fsdp2_accumulates_and_recomputes fsdp2_from_meta", SLOW),
        *cases(TWO, "fsdp_holds_few_layers fsdp1 fsdp1_states checkpoint_of_fsdp2 checkpoint_of_fsdp1", SLOW),
        *cases(FOUR, "rings messages_from_anyone two_stages objects channels meshes redistribution", SLOW),
        *cases(FOUR, "random_dtensors fsdp2_accumulates_and_recomputes fsdp2_with_tensor_parallel", SLOW),
        *cases(FOUR, "checkpoint_of_fsdp2", SLOW),
    ],
)
def test_program(case, verdicts):
    verdicts.check(case)
