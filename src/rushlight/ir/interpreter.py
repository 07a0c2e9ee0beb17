"""The reference interpreter: runs a Graph on NumPy, one primitive at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rushlight.ir.graph import Graph, Node, Value, require
from rushlight.ir.sizes import Expr, Symbol, evaluate
from rushlight.ir.types import Array, TensorType


def _bind(attribute: Any, sizes: Mapping[Symbol, int]) -> Any:
    match attribute:
        case Expr():
            return evaluate(attribute, sizes)
        case tuple():
            return tuple(_bind(item, sizes) for item in attribute)
        case TensorType(dtype, shape):
            return TensorType(dtype, _bind(shape, sizes))
    return attribute


def run_node(node: Node, operands: Sequence[Array], sizes: Mapping[Symbol, int]) -> list[Array]:
    op = replace(node.op, **{k: _bind(v, sizes) for k, v in node.op.attributes().items()})
    with np.errstate(all="ignore"):
        computed = op.evaluate(*operands)
    results = []
    for value, array in zip(
        node.results, computed if isinstance(computed, tuple) else (computed,), strict=True
    ):
        results.append(value.dtype.cast(np.asarray(array)))
        shape = results[-1].shape
        require(shape == _bind(value.shape, sizes), f"{node.op} gave {shape}, not {value.type}")
    return results


def interpret(graph: Graph, sizes: Sequence[int], inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs. They may share memory with the inputs and with each other."""
    bound = dict(zip(graph.symbols, sizes, strict=True))
    arrays: dict[Value, Array] = dict(zip(graph.inputs, inputs, strict=True))
    last_reader = {operand: node for node in graph.nodes for operand in node.operands}
    kept = set(graph.outputs)
    for node in graph.nodes:
        results = run_node(node, [arrays[operand] for operand in node.operands], bound)
        arrays.update(zip(node.results, results, strict=True))
        for operand in set(node.operands) - kept:
            if last_reader[operand] is node:
                del arrays[operand]
    return [arrays[output] for output in graph.outputs]
