"""Lowers the extern calls that are collectives to StableHLO's, which work across replicas."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass

from rushlight import ops
from rushlight.errors import UnsupportedError
from rushlight.ir import DType, Graph, Node, Primitive, Shape, TensorType, Value, apply
from rushlight.ir.collectives import Collective, Exchange
from rushlight.ir.effects import Extern
from rushlight.passes.rewrite import rewrite
from rushlight.targets.mlir.printer import listed

_BITS = {1: DType.i8, 2: DType.i16, 4: DType.i32, 8: DType.i64}


@dataclass(frozen=True)
class ReplicaId(Primitive):
    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(DType.u32, ())


@dataclass(frozen=True)
class CrossReplica(Primitive):
    """An exchange that is one op of StableHLO's, with a result of this shape."""

    exchange: Exchange
    shape: Shape

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, self.shape)

    def spelling(self) -> tuple[str, dict[str, object]]:
        """The op's name and properties."""
        kind, groups, shift = self.exchange.kind, self.exchange.groups, self.exchange.peer
        if kind == "rotate":
            pairs = [(x, g[(k + shift) % len(g)]) for g in groups for k, x in enumerate(g)]
            return "stablehlo.collective_permute", {"source_target_pairs": _table(*pairs)}
        properties: dict[str, object] = {"replica_groups": _table(*groups)}
        match kind:
            case "all_gather":
                properties["all_gather_dim"] = 0
            case "reduce_scatter":
                properties["scatter_dimension"] = 0
            case "all_to_all":
                properties.update(split_dimension=0, concat_dimension=0, split_count=len(groups[0]))
        return f"stablehlo.{kind}", properties


def _table(*rows: tuple[int, ...]) -> str:
    return f"dense<[{listed(map(list, rows))}]> : tensor<{len(rows)}x{len(rows[0])}xi64>"


def _exchange(node: Node) -> Exchange | str | None:
    custom = node.op.custom if isinstance(node.op, Extern) else None
    return custom.exchange if isinstance(custom, Collective) else None


def replica_count(graph: Graph) -> int:
    """How many replicas run a graph whose collectives have been lowered."""
    exchanges = (node.op.exchange for node in graph.walk() if isinstance(node.op, CrossReplica))
    return max((sum(map(len, x.groups)) for x in exchanges), default=1)


def with_collectives(graph: Graph) -> Graph:
    refused = {
        f"\n  {node.op.name}{f', at {node.source}' if node.source else ''}: {problem}": None
        for node in graph.walk()
        if isinstance(node.op, Extern) and isinstance(problem := _exchange(node), str)
    }
    if refused:
        raise UnsupportedError(f"Rushlight cannot write these in StableHLO:{''.join(refused)}")

    def rule(node: Node) -> list[Value] | None:
        if not isinstance(exchange := _exchange(node), Exchange):
            return None
        # An op that writes in place gives its tensors twice. Any further operands are splits.
        pairs = zip(itertools.cycle(node.operands), node.results, strict=False)
        return [_lowered(exchange, x, result.shape) for x, result in pairs]

    return rewrite(graph, rule)


def _lowered(exchange: Exchange, x: Value, shape: Shape) -> Value:
    if exchange.kind == "broadcast":
        return _broadcast(exchange, x)
    if exchange.reduction == "mean":
        total = _lowered(Exchange(exchange.kind, exchange.groups, "add"), x, shape)
        return ops.div(total, len(exchange.groups[0]))
    if exchange.reduction in ("and", "or", "xor"):
        return _bitwise(exchange, x, shape)
    # A tensor of rank 0 is gathered as if it had one element.
    return apply(CrossReplica(exchange, shape), x if x.rank == len(shape) else ops.unsqueeze(x, 0))


def _bitwise(exchange: Exchange, x: Value, shape: Shape) -> Value:
    """XLA has no bitwise reductions across replicas, so each replica combines the parts itself."""
    count = len(exchange.groups[0])
    if exchange.kind == "all_reduce":
        parts = _lowered(
            Exchange("all_gather", exchange.groups), ops.unsqueeze(x, 0), (count, *shape)
        )
    else:
        parts = ops.reshape(
            _lowered(Exchange("all_to_all", exchange.groups), x, x.shape), (count, *shape)
        )
    combine = functools.partial(ops.pointwise, exchange.reduction)
    rows = (ops.slice_axis(parts, 0, k, 1) for k in range(count))
    return ops.reshape(functools.reduce(combine, rows), shape)


def _broadcast(exchange: Exchange, x: Value) -> Value:
    """XLA's CPU has no `collective_broadcast`. So the source's bits are added to the others' zeros,
    which is exact, and grows with the tensor as a broadcast does."""
    rank = ops.convert(apply(ReplicaId()), DType.i64)
    sources = (ops.eq(rank, group[exchange.peer]) for group in exchange.groups)
    bits = ops.bitcast(x, _BITS[x.dtype.bytes]) if x.dtype.is_float else x
    own = ops.select(functools.reduce(ops.or_, sources), bits, 0)
    return ops.bitcast(
        _lowered(Exchange("all_reduce", exchange.groups, "add"), own, x.shape), x.dtype
    )
