"""The tape, the cut and the cut policy, on an engine of their own and with no tensors."""

import numpy as np
import pytest
import torch

from lazyxla._engine.engine import Engine
from lazyxla._engine.node import Buffer, Node
from lazyxla._engine.periods import Periods
from lazyxla._ir.op import Spec, intern, leaf_op_of

ROW = Spec((3,), torch.float32)
NEG, SIN, COS, ABS = (intern(f"aten::{name}", (ROW,), (ROW,)) for name in ("neg", "sin", "cos", "abs"))
PAIR = intern("aten::pair", (ROW,), (ROW, ROW))
LIMIT = 20


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("LAZYXLA_MAX_PENDING_OPS", str(LIMIT))
    return Engine()


def leaf(spec=ROW):
    return Node(leaf_op_of(spec), (), Buffer(None))


def test_dropped_work_leaves_the_tape(engine):
    kept = engine.record(NEG, [leaf()])
    engine.record(SIN, [engine.record(COS, [kept])])
    assert engine.tape.pending() == [kept]


def test_what_is_held_decides_the_outputs_and_the_donors(engine):
    weight = leaf()
    first = engine.record(NEG, [weight])
    last = engine.record(COS, [engine.record(SIN, [leaf()])])
    cut = engine.look_at()
    assert [cut.nodes[position] for position in cut.graph.outputs] == [first, last]
    assert cut.held_inputs == [True, False] and cut.pinned_bytes() == ROW.nbytes


def test_the_same_work_on_other_values_has_the_same_graph(engine):
    def graph(*ops):
        node = leaf()
        for op in ops:
            node = engine.record(op, [node])
        return engine.look_at().graph

    assert graph(NEG, SIN) == graph(NEG, SIN) != graph(SIN, NEG)


def test_a_read_takes_its_ancestors_and_their_other_results(engine):
    left, right = engine.record_all(PAIR, [leaf()])
    wanted, other = engine.record(NEG, [left]), engine.record(SIN, [right])
    needed = engine.tape.needed_for_a_read([wanted])
    assert [node.op for node in needed] == [PAIR, *PAIR.picks, NEG] and other not in needed


def test_an_engine_runs_what_it_recorded(engine):
    x = Node(leaf_op_of(ROW), (), Buffer(engine.start().put(np.array([1, -2, 3], np.float32))))
    y = engine.record(NEG, [engine.record(ABS, [x])])
    engine.compute([y])
    assert np.asarray(y.buffer.get()).tolist() == [-1, -2, -3]
    assert len(engine.programs) == 1 and not engine.tape.pending()


def pieces(engine, ops, keeps=True, spec=ROW, before_each=lambda index: None):
    """The graphs into which the policy cuts a chain of ops. Nothing is compiled."""
    policy, node, cuts = engine.cut_policy, leaf(spec), []
    for index, op in enumerate(ops):
        before_each(index)
        if len(policy.history) >= policy.quiet_length and policy.is_due_before(op):
            cuts.append(tuple(each.op for each in engine.tape.pending()))
            node = leaf(spec)
        policy.history.append(op)
        node = engine.tape.add(op, [node if keeps else leaf(spec)])
    return cuts


def distinct(count):
    return [intern("aten::roll", (ROW, shift), (ROW,)) for shift in range(count)]


@pytest.mark.parametrize("body", [[NEG], [NEG, SIN, COS], [NEG, SIN, SIN, SIN, SIN, COS, SIN], distinct(3 * LIMIT)])
def test_a_loop_is_cut_into_equal_pieces(engine, body):
    cuts = pieces(engine, [ABS, ABS, *body * 100])
    assert len(cuts) > 3 and len(set(cuts[1:])) == 1
    assert len(cuts[-1]) % len(body) == 0 and len(cuts[-1]) <= LIMIT + 2 * len(body)


def test_code_that_never_repeats_is_cut_at_ten_times_the_limit(engine):
    assert [len(cut) // LIMIT for cut in pieces(engine, distinct(25 * LIMIT))] == [10, 10]


def test_dropped_results_do_not_count(engine):
    assert not pieces(engine, [NEG, SIN] * 500, keeps=False)


def test_a_backward_pass_gets_room_to_end_its_step(engine):
    def backward(index):
        if index == LIMIT - 1:
            engine.cut_policy.note_backward()

    assert not pieces(engine, [NEG, SIN] * 2 * LIMIT, before_each=backward)
    engine.cut_policy.note_step()
    assert pieces(engine, [NEG, SIN] * 2 * LIMIT)


def test_large_uploads_bring_the_cut_forward(engine):
    large = Spec((1 << 27,), torch.float32)
    assert not pieces(engine, [NEG] * 5, spec=large)
    engine.cut_policy.note_step()
    assert pieces(engine, [NEG] * 5, spec=large, before_each=lambda _: engine.cut_policy.note_upload(large.nbytes))


def test_the_anchor_is_the_op_of_the_outermost_loop():
    periods = Periods()
    periods.observe([ABS, *[COS, *[NEG, SIN] * 4] * 3])
    assert periods.anchor() == (COS, 9)
