"""Ops and graphs by themselves, with no device."""

import pytest
import torch

from lazyxla._ir import difference, text
from lazyxla._ir.fallout import Fallout, Fault
from lazyxla._ir.graph import Graph, Instruction, Writes
from lazyxla._ir.nested import flatten, map_to_lists, map_to_tuples
from lazyxla._ir.numbers import NumberRole, number_op, starts_as_constant
from lazyxla._ir.op import Constant, Like, Spec, engine_op, fill_template, intern, leaf_op_of

ROW, NUMBER = Spec((3,), torch.float32), Spec((), torch.float64, weak=True)
DATA, FLOAT = leaf_op_of(ROW), number_op(torch.float64, NumberRole.EXPONENT)


def op(name, *args, outs=(ROW,)):
    return intern(f"aten::{name}", args, outs)


NEG, SIN, POW = op("neg", ROW), op("sin", ROW), op("pow", ROW, NUMBER)


def chain(*ops, leaf=DATA):
    """Each op takes the one before it."""
    return Graph((leaf, *ops), tuple(range(len(ops))), (len(ops),))


@pytest.mark.parametrize(("a", "b"), [(1, 1.0), (1, True), (0.0, -0.0), ((1, 2), (2, 1))])
def test_constants_that_python_finds_alike_make_different_ops(a, b):
    assert op("fill", ROW, a) is op("fill", ROW, a) is not op("fill", ROW, b)


def test_nan_makes_one_op():
    assert op("fill", ROW, float("nan")) is op("fill", ROW, float("nan"))


def test_an_op_knows_its_inputs_and_results():
    sort = op("sort", (ROW, None, ROW), Like(ROW), 0, outs=(ROW, None, (Spec((3,), torch.int64),)))
    assert (sort.arity, sort.has_one_result, sort.is_assertion) == (2, False, False)
    assert [(pick.index, pick.arity, pick.spec.dtype) for pick in sort.picks] == [
        (0, 1, ROW.dtype),
        (1, 1, torch.int64),
    ]
    assert op("check", ROW, outs=()).is_assertion
    assert NEG.leaf_op is SIN.leaf_op is DATA.leaf_op is DATA
    assert engine_op("aten::neg", (DATA,), DATA) is NEG


def test_a_template_is_filled_in_order():
    inputs = iter("abc")
    filled = fill_template(
        (ROW, (ROW, None, Like(ROW)), Constant(2), NUMBER, "mean"),
        next_input=lambda _: next(inputs),
        like=lambda spec: spec.shape,
        constant=float,
    )
    assert repr(filled) == "['a', ['b', None, (3,)], 2.0, 'c', 'mean']"


def test_only_plain_sequences_are_walked():
    step = Instruction(NEG, (0,))
    assert flatten([1, (2, [None, step])]) == [1, 2, step]
    assert map_to_lists(str, (1, (2, None))) == ["1", ["2", None]]
    assert map_to_tuples(str, [1, [2, None]]) == ("1", ("2", None))


@pytest.mark.parametrize(
    ("role", "value", "expected"),
    [("ARGUMENT", 2, False), ("SEED", 2, False), ("INDEX", 900, True)]
    + [("EXPONENT", value, True) for value in (2, -0.5, 4.0)]
    + [("EXPONENT", value, False) for value in (0.3, 4.5, 2j, float("nan"))],
)
def test_which_numbers_are_compiled_in(role, value, expected):
    assert starts_as_constant(number_op(torch.float64, NumberRole[role]), value) is expected


def test_graphs_are_equal_by_structure():
    graph = Graph((DATA, NEG, SIN), (0, 1), (2,))
    assert graph == chain(NEG, SIN) and hash(graph) == hash(chain(NEG, SIN))
    assert graph.interned() is chain(NEG, SIN).interned()
    others = [
        chain(SIN, NEG),
        Graph(graph.ops, (0, 0), (2,)),
        Graph(graph.ops, (0, 1), (1, 2)),
        Graph(graph.ops, (0, 1), (2,), Writes((2,), (0,), (False,))),
        Graph(graph.ops, (0, 1), (2,), Writes((2,), (0,), (True,))),
    ]
    assert len({graph, *others}) == len({repr(each) for each in (graph, *others)}) == 6


def test_steps_come_from_the_flat_form():
    graph = Graph((DATA, FLOAT, POW, NEG), (0, 1, 2), (3,), Writes((3,), (0,), (True,)))
    assert graph.instructions == (
        Instruction(DATA, ()),
        Instruction(FLOAT, ()),
        Instruction(POW, (0, 1)),
        Instruction(NEG, (2,), 0, True),
    )
    assert (graph.arrays, graph.calls, graph.results) == ([0], [2, 3], (ROW,))
    with pytest.raises(ValueError, match="another number of inputs"):
        _ = Graph((DATA, POW), (0,), (1,)).instructions


def test_text_shows_what_the_outputs_need():
    graph = Graph((DATA, FLOAT, SIN, POW), (0, 0, 1), (3,))
    assert text.render(graph, {1: 2.0}, {3: ["<=3"]}).splitlines() == [
        "IR {",
        "  %0 = f32[3] xla::data()",
        "  %1 = f64[] xla::number(2.0)",
        "  %2 = f32[<=3] aten::pow(%0, %1), ROOT=0",
        "}",
    ]


def test_a_long_chain_is_rendered_without_recursion():
    assert text.render(chain(*[NEG] * 5000), {}, {}).count("aten::neg") == 5000


@pytest.mark.parametrize(
    ("new", "words", "position"),
    [
        (chain(NEG, NEG), "aten::neg comes where aten::sin did", 2),
        (chain(NEG, SIN, NEG), "goes on with aten::neg", 3),
        (chain(NEG), "ends where aten::sin came", None),
        (chain(NEG, SIN, leaf=leaf_op_of(Spec((4,), torch.float32))), "input 0 was [3], now [4]", 1),
        (Graph((DATA, NEG, SIN), (0, 0), (2,)), "aten::sin takes another tensor", 2),
        (Graph((DATA, NEG, SIN), (0, 1), (1, 2)), "aten::neg is now kept", 1),
    ],
)
def test_the_first_difference_is_named(new, words, position):
    found = difference.between(chain(NEG, SIN), new, {}, {})
    assert words in found.reason and found.position == position


def test_a_dropped_result_is_named_although_it_has_no_position():
    pair = op("frexp", ROW, outs=(ROW, ROW))
    both, first = Graph((DATA, pair, *pair.picks), (0, 1, 1), (2, 3)), Graph((DATA, pair, pair.picks[0]), (0, 1), (2,))
    assert "aten::frexp is no longer kept" in difference.between(both, first, {}, {}).reason
    assert "aten::frexp is now kept" in difference.between(first, both, {}, {}).reason


def test_only_a_similar_graph_is_a_version_of_another():
    old, unlike = chain(NEG, SIN, NEG), chain(*[op("cos", ROW)] * 3)
    assert difference.nearest(chain(NEG, SIN, SIN), [unlike, old]) is old
    assert difference.nearest(unlike, [old]) is None


def test_a_failure_spoils_what_depends_on_it_and_later_writes_of_state():
    # 2 may fail, and 3 writes its result to weight 0. Instruction 4 only decays weight 1, and step 5 is a plain result.
    graph = Graph((DATA, DATA, NEG, SIN, NEG, SIN), (0, 2, 1, 1), (3, 4, 5), Writes((3, 4), (0, 1), (True, True)))
    fallout = Fallout(graph, [Fault(2, [2])])
    assert fallout.spoilers == [0, 0, 1, 1, 1, 0]
    assert [fallout.version_left(position, 1) for position in (3, 4, 5)] == [0, 1, 5]
    assert [fallout.can_lose(position) for position in (2, 3)] == [True, False]
