"""A call of a padded op, in the form that a padding rule takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lazyxla._ir.nested import flatten, map_to_lists
from lazyxla._ir.op import Constant
from lazyxla._ir.padding import PaddedSpec, Variable
from lazyxla._lowering.algorithms.bitstream import seed_for
from lazyxla._lowering.context import Context, PaddedIndex
from lazyxla._lowering.dtypes import TO_NUMPY
from lazyxla._lowering.padding.table import argument_names, rule_for
from lazyxla._lowering.padding.values import Dim, Padded, Size, bound, fitted, real
from lazyxla._lowering.registry import LOWERINGS, Unsupported


@dataclass(frozen=True)
class PaddedCall:
    """An op's arguments, with a `Padded` for each tensor or number: `call["self"].shape`, or `call["dim"]`."""

    ctx: Context
    #: In the order of the lowering's parameters.
    args: list[Any]
    #: The results' types and real sizes, laid out as the lowering returns them.
    outs: list[Any]

    @property
    def name(self) -> str:
        """Without namespace and overload: "add" for `aten::add.Tensor`."""
        return self.ctx.name.partition("::")[2].partition(".")[0]

    @property
    def out(self) -> Padded:
        first: Padded = flatten(self.outs)[0]
        return first

    def __contains__(self, name: str) -> bool:
        return name in argument_names(self.ctx.name)

    def __getitem__(self, name: str) -> Any:
        return self.args[argument_names(self.ctx.name).index(name)]

    def get(self, name: str) -> Any:
        return dict(zip(argument_names(self.ctx.name), self.args)).get(name)

    def tensors(self) -> list[Padded]:
        return [arg for arg in flatten(self.args) if isinstance(arg, Padded)]

    def with_args(self, /, **changes: object) -> "PaddedCall":
        """The call with other arguments, which may be plain arrays. Names that the op lacks are skipped."""
        named = {argument_names(self.ctx.name).index(name): arg for name, arg in changes.items() if name in self}
        return replace(self, args=[named.get(at, arg) for at, arg in enumerate(self.args)])

    def with_each(self, change: Callable[[Padded], Padded], *names: str) -> "PaddedCall":
        """The call with `change` applied to the tensors of these arguments, or of all."""

        def changed(arg: object) -> object:
            return change(arg) if isinstance(arg, Padded) and isinstance(arg.array, Array) else arg

        if not names:
            return replace(self, args=map_to_lists(changed, self.args))
        return self.with_args(**{name: map_to_lists(changed, [self.get(name)])[0] for name in names})

    def masked(self, fill: ArrayLike, *names: str, along: Sequence[int] | None = None) -> "PaddedCall":
        """The call with `Padded.masked` applied to the tensors of these arguments, or of all."""
        return self.with_each(lambda x: x.masked(fill, along), *names)

    def with_context(self, **changes: Any) -> "PaddedCall":
        return replace(self, ctx=replace(self.ctx, **changes))

    def with_shapes(self, *shapes: Sequence[int]) -> "PaddedCall":
        """The call with other shapes for its first results, such as those that the inputs' bounds lead to."""
        first = [None if out is None else out.update(shape=tuple(shape)) for out, shape in zip(self.ctx.outs, shapes)]
        return self.with_context(outs=(*first, *self.ctx.outs[len(first) :]))

    def drawing(self, shape: Sequence[Dim]) -> "PaddedCall":
        """The call of a random op whose draws have these sizes. By default they have the result's."""
        return self.with_context(seed=self.ctx.seed._replace(real_sizes=list(map(real, shape))))

    def indexing(self, *uses: tuple[Padded, Dim], writes: bool = False) -> "PaddedCall":
        """The call, told of each index that its lowering checks, with the size of the dimension that it goes into."""
        padded = [PaddedIndex(real(size), index.is_real(), bound(size) if writes else 0) for index, size in uses]
        return self.with_context(padded_indices=iter(padded))

    def run(self, /, **changes: object) -> Any:
        """Runs the op's own lowering on the whole buffers, with `changes` in place of those arguments."""
        return self.with_args(**changes).run_knowing()

    def run_knowing(self, **real_sizes: object) -> Any:
        """`run`, for a lowering that takes some real sizes by keyword, beside the arguments of its schema."""
        return LOWERINGS[self.ctx.name].function(self.ctx, *map_to_lists(_at_bounds, self.args), **real_sizes)

    def as_results(self, *results: Array) -> tuple[Array, ...]:
        """Brings each result from the shape that the inputs' bounds lead to, to its own bounds."""
        return tuple(fitted(x, out.array.shape) if out.array.size else x for x, out in zip(results, self.outs))


def _at_bounds(arg: object) -> object:
    return arg.array if isinstance(arg, Padded) else bound(arg) if isinstance(arg, Size) else arg


def lower_padded(ctx: Context, args: Sequence[object], outs: Sequence[object], inputs: Sequence[Array]) -> Any:
    """The results of the padded op whose `Padding` has these arguments and results. `inputs` end in its variables."""
    if (rule := rule_for(ctx.name)) is None:
        raise Unsupported("it has no rule for ignoring padding")
    tensors = sum(isinstance(arg, PaddedSpec) and arg.is_input for arg in flatten(args))
    arrays, values = iter(inputs[:tensors]), inputs[tensors:]
    sizes: dict[int, Size] = {}

    def filled(arg: Any, is_result: bool = False) -> Any:
        if isinstance(arg, Variable):
            return sizes.setdefault(arg.index, Size(values[arg.index], arg.bound))
        if not isinstance(arg, PaddedSpec):
            return Padded(jnp.asarray(arg.value), ()) if isinstance(arg, Constant) else arg
        like: Any = jax.ShapeDtypeStruct(arg.at_bounds().shape, TO_NUMPY[arg.dtype])
        return Padded(next(arrays) if arg.is_input and not is_result else like, tuple(map(filled, arg.shape)))

    call = PaddedCall(ctx, map_to_lists(filled, args), map_to_lists(lambda out: filled(out, is_result=True), outs))
    if LOWERINGS[ctx.name].random:
        ctx.seed = seed_for(ctx.platform, call.args.pop().array)
        call = call.drawing(call.out.shape)
    return rule.function(call)
