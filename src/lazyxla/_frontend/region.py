"""A block of code that is one step: `lazyxla.step` and `lazyxla.compile`."""

import contextlib
from collections.abc import Mapping

from lazyxla._backend import xla_flags
from lazyxla._engine.engine import engine
from lazyxla._engine.scope import scope
from lazyxla._frontend import steps
from lazyxla._ir.graph import Graph
from lazyxla._lowering.options import XlaFlags


class Region(contextlib.ContextDecorator):
    """Code that is one step. What was pending before it runs first, so that its graph is the same each time."""

    def __init__(
        self,
        full_graph: bool = False,
        name: str | None = None,
        max_graphs: int | None = None,
        options: Mapping[str, str | int | float | bool] | None = None,
    ) -> None:
        if max_graphs is not None and max_graphs < 1:
            raise ValueError(f"max_different_graphs must be at least 1, but got {max_graphs}")
        self._full_graph, self._max_graphs = full_graph, max_graphs
        self._label = f"the compiled region {name!r}" if name else "the compiled region"
        self._graphs: set[Graph] = set()
        self._options = options
        #: The flags to go back to, for each call that is in the region now.
        self._outer_options: list[XlaFlags] = []

    def __enter__(self) -> None:
        if not scope.region_depth:
            engine.launch_all()
        scope.region_depth += 1
        if self._options is not None:
            self._outer_options.append(engine.xla_flags)
            engine.xla_flags = xla_flags.from_user(self._options)
        if self._full_graph:
            scope.launch_bans.append(f"{self._label} has full_graph=True")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        scope.region_depth -= 1
        if self._full_graph:
            scope.launch_bans.pop()
            scope.keeps_step_whole = True
        try:
            if kind is None and self._max_graphs is not None:
                self._count_graph(self._max_graphs)
            if kind is None and not scope.region_depth:
                steps.sync()
            elif kind is None and self._options is not None:
                engine.launch_all()  # An inner region with options of its own cannot share a program.
        finally:
            if self._options is not None:
                engine.xla_flags = self._outer_options.pop()

    def _count_graph(self, limit: int) -> None:
        with engine.lock:
            graph = engine.look_at().graph
        if graph not in self._graphs and len(self._graphs) == limit:
            raise RuntimeError(
                f"Maximum number of different graphs allowed per function exceeded: {self._label} has "
                f"max_different_graphs={limit}. A shape, a dtype or a branch has changed."
            )
        self._graphs.add(graph)
