"""Reads what a functional collective does from its arguments and its process group."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from rushlight.frontend.torch import compat
from rushlight.ir import Size
from rushlight.ir.collectives import Exchange, Groups, Kind, replica_groups

_KINDS: dict[str, Kind] = {
    "all_reduce": "all_reduce",
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "broadcast": "broadcast",
}
_REDUCTIONS = {
    "sum": "add",
    "avg": "mean",
    "product": "mul",
    "min": "min",
    "max": "max",
    "band": "and",
    "bor": "or",
    "bxor": "xor",
}


def exchange_of(name: str, args: Mapping[str, Any], is_complex: bool) -> Exchange | str:
    """The exchange, or why there is none. The group is read now, since it may not outlive this."""
    kind = _KINDS.get(name.removesuffix("_").removesuffix("_coalesced"))
    if kind is None:
        return "it is not a collective that every rank can call alike"
    group = (
        compat.process_group(args["group_name"])
        if dist.is_available() and dist.is_initialized()
        else None
    )
    if group is None:
        return f"this process had no process group {args['group_name']!r} at export"
    ranks, world = dist.get_process_group_ranks(group), dist.get_world_size()
    if (groups := replica_groups(ranks, world)) is None:
        return f"shifted copies of its group, {ranks}, do not tile the {world} ranks"
    if args.get("group_size", len(ranks)) != len(ranks):
        return f"it is for {args['group_size']} ranks, and its group has {len(ranks)}"
    if kind == "all_to_all":
        splits = args["input_split_sizes"], args["output_split_sizes"]
        return _all_to_all(groups, dist.get_rank(group), *splits)
    reduction = _REDUCTIONS.get(args.get("reduce_op", "sum").lower())
    if reduction is None or (is_complex and reduction not in ("add", "mean")):
        return f"it needs the reduction {args['reduce_op']!r}" + " of complex numbers" * is_complex
    return Exchange(kind, groups, reduction if "reduce_op" in args else "", args.get("src", 0))


def _all_to_all(
    groups: Groups, rank: int, sent: Sequence[Size], received: Sequence[Size]
) -> Exchange | str:
    if len({*sent, *received}) <= 1:
        return Exchange("all_to_all", groups)
    # `permute_tensor` sends everything to one rank.
    match [[k for k, size in enumerate(side) if size != 0] for side in (sent, received)]:
        case [[target], [source]] if sent[target] == received[source]:
            shift = (target - rank) % len(sent)
            if (source + shift) % len(sent) == rank:
                return Exchange("rotate", groups, peer=shift)
    return f"its splits, {[*sent]} and {[*received]}, are neither even nor those of a rotation"
