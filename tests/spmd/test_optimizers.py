"""Optimizers under SPMD, which must be on before the runtime starts."""

from harness import run_program


def test_an_optimizer_with_no_hash_steps_on_a_mesh_of_one_device():
    result = run_program("""
        lazyxla.spmd.enable()
        class Comparable(torch.optim.SGD):
            def __eq__(self, other):
                return self is other
        weight = torch.ones(4, device="xla", requires_grad=True)
        lazyxla.spmd.mark_sharding(weight, lazyxla.spmd.Mesh([0], (1, 1)), (0,))
        weight.sum().backward()
        Comparable([weight], lr=0.5, momentum=0.9).step()
        assert weight.tolist() == [0.5] * 4
    """)
    assert result.returncode == 0, result.stderr
