"""Reproducers: when Rushlight itself fails, it writes a minimised script that fails alike."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rushlight.errors import InternalError, RushlightError
from rushlight.ir.binding import subgraph
from rushlight.ir.effects import Extern
from rushlight.ir.graph import Graph, Layout, Node, Primitive, reachable
from rushlight.ir.parse import parse_graph, parse_size
from rushlight.ir.shapes import dense_strides
from rushlight.ir.sizes import Shape
from rushlight.support.platform import system
from rushlight.support.signals import let_through

Compiler = Callable[[Graph, Layout, str], object]
"""A top-level function that a script can import. The string names a target or a dialect."""
_SECONDS_TO_MINIMISE = 20


class ReproducedError(InternalError):
    """A bug whose message says how to replay it."""


def reported(error: BaseException, script: Sequence[str]) -> ReproducedError:
    """Writes the script's lines to a new file, which only this user can read."""
    problem = str(error) if isinstance(error, InternalError) else f"{type(error).__name__}: {error}"
    try:
        folder = os.environ.get("RUSHLIGHT_DUMP") or None
        handle, path = tempfile.mkstemp(".py", "rushlight-bug-", folder)
        with open(handle, "w", encoding="ascii", newline="\n") as file:
            file.write("\n".join([f"# Rushlight failed with {problem[:200]!a}", *script, ""]))
        advice = f"To replay it, run:\n  {system.command_line([sys.executable, path])}"
    except OSError as refusal:
        advice = f"No reproducer could be written: {refusal}"
    return ReproducedError(f"{problem}\nThis is a bug in Rushlight. {advice}")


@contextlib.contextmanager
def reproducing(compiler: Compiler, graph: Graph, layout: Layout, target: str) -> Iterator[None]:
    """Writes a reproducer for a bug in work that equals `compiler(graph, layout, target)`."""
    try:
        yield
    except Exception as error:
        let_through(error)
        on_purpose = isinstance(error, RushlightError) and not isinstance(error, InternalError)
        if on_purpose or isinstance(error, ReproducedError | ImportError):
            raise
        graph, layout = _minimised(lambda x, y: compiler(x, y, target), graph, layout, error)
        sides = layout.input_strides, layout.output_strides
        strides = ([[*map(str, x)] for x in side] for side in sides)
        kinds = {type(node.op) for node in graph.walk()}
        private: list[Any] = [x for x in kinds if not x.__module__.startswith(f"{__package__}.")]
        script = [
            "from rushlight.ir.reproducers import replay",
            *(f"from {x.__module__} import {x.__name__}" for x in (compiler, *private)),
            "",
            "graph = [",
            *(f"    {line!a}," for line in str(graph).split("\n")),
            "]",
            f"layout = {(*strides, layout.mutated)!a}",
            f"private = [{', '.join(x.__name__ for x in private)}]",
            f"replay({compiler.__name__}, graph, *layout, {target!a}, private)",
        ]
        raise reported(error, script) from error


def replay(
    compiler: Compiler,
    lines: Sequence[str],
    input_strides: Any,
    output_strides: Any,
    mutated: tuple[int, ...],
    target: str,
    private: Sequence[type[Primitive]],
) -> None:
    graph = parse_graph("\n".join(lines), private)

    def parsed(side: Any) -> tuple[Shape, ...]:
        return tuple(tuple(parse_size(text, graph.symbols) for text in x) for x in side)

    compiler(graph, Layout(parsed(input_strides), parsed(output_strides), mutated), target)


def _crash_site(error: BaseException) -> tuple[Any, ...]:
    return type(error), *traceback.extract_tb(error.__traceback__)[-1][:2]


def _minimised(
    attempt: Callable[[Graph, Layout], object], graph: Graph, layout: Layout, error: Exception
) -> tuple[Graph, Layout]:
    """Delta debugging: drops ever shorter runs of nodes, so long as the same line fails."""
    deadline, site = time.monotonic() + _SECONDS_TO_MINIMISE, _crash_site(error)

    def fails(nodes: Sequence[Node]) -> bool:
        try:
            attempt(*_part(graph, layout, nodes))
        except Exception as again:
            return _crash_site(again) == site
        return False

    nodes = [node for node in graph.nodes if not isinstance(node.op, Extern)]  # Text holds none.
    if not fails(nodes):
        return (graph, layout) if len(nodes) == len(graph.nodes) else _part(graph, layout, nodes)
    run = len(nodes)
    while run > 1:
        run, start = -(-run // 2), 0
        while start < len(nodes) and time.monotonic() < deadline:
            if fails(fewer := nodes[:start] + nodes[start + run :]):
                nodes = fewer
            else:
                start += run
    return _part(graph, layout, nodes)


def _part(graph: Graph, layout: Layout, nodes: Sequence[Node]) -> tuple[Graph, Layout]:
    """The subgraph of `nodes`: it takes what they read from others, and gives what they leave."""
    inside, read = set(nodes), dict.fromkeys(x for node in nodes for x in node.operands)
    reads = tuple(x for x in read if x.node not in inside)
    made = (x for node in nodes for x in node.results)
    makes = tuple(x for x in made if x not in read or x in graph.outputs)
    outside = reachable(graph.effects, inside.__contains__)
    unbacked = [symbol for node in outside for symbol in node.op.defined()]
    part = subgraph([*graph.symbols, *unbacked], reads, nodes, makes)
    given = dict(zip(graph.outputs, layout.output_strides, strict=False))
    given.update(zip(graph.inputs, layout.input_strides, strict=True))
    sides = (tuple(given.get(x) or dense_strides(x.shape) for x in xs) for xs in (reads, makes))
    return part, Layout(next(sides), next(sides))
