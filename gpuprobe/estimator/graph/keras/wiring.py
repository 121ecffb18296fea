"""How a functional model's layers are joined, in the spellings of Keras 2 and Keras 3."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from heapq import heappop, heappush
from typing import Any, NamedTuple

from gpuprobe.estimator.graph.keras.call import Arguments, leaves
from gpuprobe.estimator.graph.options import Options, items_of, whole_number
from gpuprobe.estimator.graph.shapes import LayerError

_CONSTANT = "_CONSTANT_VALUE"
_DEEPEST = 32


class Link(NamedTuple):
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int
    # Keras 3 writes down the shape, with None for the batch.
    shape: Any = None


class Node(NamedTuple):
    layer: str
    call: int
    arguments: Arguments

    def links(self) -> list[Link]:
        return list(leaves([self.arguments.positional, self.arguments.named], Link))


class WiringError(LayerError):
    def __init__(self, layer: str, problem: str) -> None:
        super().__init__(problem)
        self.layer = layer


def _is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str) and isinstance(value[1], int)


def linked(value: Any, depth: int = 0) -> Any:
    """The same structure, with a Link for each reference to a tensor."""
    if depth > _DEEPEST:
        raise LayerError("its arguments are nested too deeply")
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        config = Options(value).group("config")
        if not _is_link(history := config.items("keras_history")):
            raise LayerError("one of its inputs does not say which layer makes it")
        return Link(history[0], history[1], whole_number(history[2], "an output's number"), config.items("shape"))
    if _is_link(value):
        return (
            value[2]
            if value[0] == _CONSTANT
            else Link(value[0], value[1], whole_number(value[2], "an output's number"))
        )
    if isinstance(value, dict) and value.get("class_name") != "__tuple__":
        return {key: linked(item, depth + 1) for key, item in value.items()}
    return [linked(item, depth + 1) for item in items_of(value)] if isinstance(value, list | dict) else value


def resolved(value: Any, find: Callable[[Link], Any]) -> Any:
    if isinstance(value, Link):
        return find(value)
    if isinstance(value, dict):
        return {key: resolved(item, find) for key, item in value.items()}
    return [resolved(item, find) for item in value] if isinstance(value, list) else value


def arguments_of(inbound: Any) -> Arguments:
    if isinstance(inbound, dict) and "args" in inbound:
        return Arguments(linked(items_of(inbound["args"])), linked(dict(Options(inbound).group("kwargs").values)))
    # Keras 2 lists the first argument's tensors, and repeats the other arguments, by name, on each.
    first = inbound
    while first and isinstance(first, list | dict) and not _is_link(first):
        first = first[0] if isinstance(first, list) else next(iter(first.values()))
    named = first[3] if _is_link(first) and len(first) == 4 and isinstance(first[3], dict) else {}
    value = linked(inbound)
    lone = isinstance(value, list) and len(value) == 1 and not _is_link(inbound)
    return Arguments([value[0] if lone else value], {key: linked(item) for key, item in named.items()})


def numbered(nodes: list[Node], ends: list[Link]) -> list[Node]:
    """The nodes under the numbers that links use: a nested model's calls may count from 1, as building it was 0."""
    first: dict[str, int] = {}
    for link in (*ends, *(link for node in nodes for link in node.links())):
        first[link.layer] = min(link.call, first.get(link.layer, link.call))
    return [node._replace(call=node.call + first.get(node.layer, 0)) for node in nodes]


def in_order(nodes: list[Node], inputs: set[str]) -> list[Node]:
    """Each node after those that feed it, and otherwise as in the file."""
    places = {(node.layer, node.call): place for place, node in enumerate(nodes)}
    feeds: dict[int, list[int]] = defaultdict(list)
    waiting = [0] * len(nodes)
    for place, node in enumerate(nodes):
        for link in node.links():
            if link.layer in inputs:
                continue
            if (link.layer, link.call) not in places:
                raise WiringError(node.layer, f"reads '{link.layer[:80]}', which the model does not have")
            feeds[places[link.layer, link.call]].append(place)
            waiting[place] += 1
    ready = [place for place, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(nodes[place := heappop(ready)])
        for fed in feeds[place]:
            waiting[fed] -= 1
            if not waiting[fed]:
                heappush(ready, fed)
    if len(order) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise WiringError(stuck.layer, "waits on a cycle of layers that feed each other")
    return order
