"""Rules for normalizations, gates, attention, recurrent layers and CTC."""

from lazyxla._frontend.size_rules.arithmetic import Shape, Size, divided, product, replaced, require, same, smaller
from lazyxla._frontend.size_rules.table import size_rule

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@size_rule("linear_backward")
def linear_backward(x: Shape, grad: Shape) -> None:
    same(x[:-1], grad[:-1])


@size_rule("native_layer_norm_backward", sizes=("normalized_shape",))
def layer_norm_backward(grad: Shape, x: Shape, normalized: Shape, mean: Shape, rstd: Shape) -> None:
    same(mean, x[: -len(normalized)] + (1,) * len(normalized))
    same(rstd, mean)


@size_rule("native_group_norm", sizes=("N", "C", "HxW", "group"))
def group_norm(
    x: Shape, weight: Shape | None, bias: Shape | None, batch: Size, channels: Size, area: Size, groups: Size
) -> None:
    same((*x[:2], product(x[2:])), (batch, channels, area))
    divided(channels, groups)


@size_rule("native_group_norm_backward", sizes=("N", "C", "HxW", "group"))
def group_norm_backward(
    grad: Shape,
    x: Shape,
    mean: Shape,
    rstd: Shape,
    weight: Shape | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: Size,
) -> None:
    group_norm(x, weight, None, batch, channels, area, groups)
    same(grad, x)
    same(mean, (batch, groups))
    same(rstd, mean)


@size_rule("glu")
def glu(x: Shape, dim: int) -> Shape:
    return replaced(x, dim, divided(x[dim], 2))


@size_rule("glu_backward")
def glu_backward(grad: Shape, x: Shape, dim: int) -> None:
    same(grad, glu(x, dim))


@size_rule("_scaled_dot_product_flash_attention_for_cpu lazyxla::attention")
def attention(query: Shape, key: Shape) -> None:
    divided(query[1], key[1])


@size_rule("_scaled_dot_product_flash_attention_for_cpu_backward lazyxla::attention_backward")
def attention_backward(*, query: Shape, key: Shape) -> None:
    attention(query, key)


def _fused_attention(x: Shape, width: int, heads: int, weight: Shape, mask: Shape | None) -> None:
    same(x[-1], width)
    same(weight, (3 * width, width))
    if mask is not None and len(mask) != 2:
        same(mask, (x[0], heads, x[1], x[1]))


@size_rule("_native_multi_head_attention")
def multi_head_attention(
    query: Shape, key: Shape, value: Shape, width: int, heads: int, weight: Shape, *, mask: Shape | None
) -> Shape:
    _fused_attention(query, width, heads, weight, mask)
    return query[0], heads, query[1], key[1]


@size_rule("_transformer_encoder_layer_fwd")
def encoder_layer(x: Shape, width: int, heads: int, weight: Shape, *, mask: Shape | None) -> None:
    _fused_attention(x, width, heads, weight, mask)


@size_rule("lazyxla::recurrence")
def recurrence(cell: str, gates: Shape, initial: tuple[Shape, ...]) -> None:
    same(gates[-1], _GATES[cell] * initial[-1][-1])


@size_rule("_thnn_fused_lstm_cell")
def lstm_cell(gates: Shape, hidden_gates: Shape, memory: Shape) -> None:
    recurrence("lstm", gates, (memory,))


@size_rule("_thnn_fused_gru_cell")
def gru_cell(gates: Shape, hidden_gates: Shape, hidden: Shape) -> Shape:
    """The workspace has both sets of gates, and the state."""
    recurrence("gru", gates, (hidden,))
    return hidden[0], 2 * gates[1] + hidden[1]


@size_rule("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad: Shape, workspace: Shape) -> Shape:
    gates = grad[0], _GATES["gru"] * grad[1]
    same(workspace, gru_cell(gates, gates, grad))
    return gates


@size_rule("_ctc_loss.Tensor")
def ctc_loss(log_probs: Shape, targets: Shape, *, blank: int) -> Shape:
    """The lowering keeps a state for each label that a path can reach, and for the blanks around those."""
    steps, batch, classes = log_probs
    require(blank < classes)
    return batch, steps, 2 * smaller(targets[-1], steps) + 1


@size_rule("_ctc_loss_backward.Tensor")
def ctc_loss_backward(grad: Shape, log_probs: Shape, targets: Shape, *, log_alpha: Shape, blank: int) -> None:
    same(log_alpha, ctc_loss(log_probs, targets, blank=blank))
