"""A strand: the places of one size in a skeleton's integers, as far as the graph's edges carry that size.

An op may need two of its sizes to be equal, and an edge always does. So a strand may be given a variable of its own,
but only as a whole.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from lazyxla._passes.skeleton import Skeleton


def strands(skeleton: Skeleton, keys: Sequence[Hashable]) -> Iterator[list[int]]:
    """The places that have the same key, in one op or in ops that edges link. Those whose key is None are left out."""
    graph = skeleton.graph
    unvisited: dict[tuple[int, Hashable], list[int]] = {}
    for position, span in enumerate(skeleton.spans()):
        for place in range(span.start, span.stop):
            if keys[place] is not None:
                unvisited.setdefault((position, keys[place]), []).append(place)
    edges = ((position, source) for position, each in enumerate(graph.instructions) for source in each.inputs)
    neighbours: defaultdict[int, list[int]] = defaultdict(list)
    for a, b in itertools.chain(edges, zip(graph.writes.positions, graph.writes.replaces)):
        neighbours[a].append(b)
        neighbours[b].append(a)
    while unvisited:
        (start, key), places = unvisited.popitem()
        frontier = [start]
        while frontier:
            for position in neighbours[frontier.pop()]:
                if found := unvisited.pop((position, key), None):
                    places += found
                    frontier.append(position)
        yield places
