"""Notices a model that was exported in training mode, where that changes its results."""

import re
import warnings
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from rushlight.frontend.torch import compat
from rushlight.frontend.torch.trace.calls import in_schema_order, leaves, written_by

_DROPOUT_MODULE = re.compile(r"(Dropout(\dd)?|StochasticDepth|DropPath)$")
_STATISTICS = "updates batch norm's running statistics"


class TrainingModeWarning(UserWarning):
    """An exported program does what a model in training mode does, such as dropout."""


def warn_if_training(source: Any, program: ExportedProgram, stacklevel: int = 3) -> None:
    """Warns the caller's caller. A module in eval mode is taken to mean what it does.

    Any other source has no mode, so only the ops that belong to training count in it.
    """
    is_module = isinstance(source, torch.nn.Module)
    if is_module and not any(x.training for x in source.modules()):
        return
    nodes = [
        x for x in compat.all_nodes(program.graph_module) if isinstance(x.target, compat.OpOverload)
    ]
    effects = {_effect(node, is_module) for node in nodes} - {""}
    if is_module and _STATISTICS not in effects and _updates_buffers(program, nodes):
        effects.add("updates its buffers")
    if effects:
        warnings.warn(
            f"the model was exported in training mode, so each call {' and '.join(sorted(effects))}"
            "; for inference, call model.eval() before exporting it",
            TrainingModeWarning,
            stacklevel=stacklevel,
        )


def _effect(node: Any, any_random: bool) -> str:
    """What a node does only in training, if anything. ATen's ops name these arguments alike."""
    op = node.target
    if op.namespace != "aten":
        return ""
    names = (x.name for x in compat.schema(op).arguments)
    given = dict(zip(names, in_schema_order(op, node.args, node.kwargs), strict=True))
    name = op.overloadpacket.__name__
    if any(given.get(flag) is False for flag in ("train", "training", "use_input_stats")):
        return ""
    if given.get("running_mean") is not None and not re.search("no_training|no_update", name):
        return _STATISTICS
    if "num_layers" in given:
        return "applies dropout" if given["num_layers"] != 1 and given.get("dropout") else ""
    if (rate := "p" if "dropout" in name else "dropout_p") in given:
        return "applies dropout" if given[rate] else ""
    if "rrelu" in name:
        return "draws RReLU's slopes at random"
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return ""
    if _comes_from_dropout(node):
        return "applies dropout"
    return "draws random numbers" if any_random else ""


def _comes_from_dropout(node: fx.Node) -> bool:
    """Judged by the function and innermost module in the node's metadata, which a .pt2 keeps."""
    _, function = node.meta.get("torch_fn") or ("", "")
    modules = [str(kind) for _, kind in (node.meta.get("nn_module_stack") or {}).values()]
    return "dropout" in function or any(map(_DROPOUT_MODULE.search, modules[-1:]))


def _updates_buffers(program: ExportedProgram, nodes: list[Any]) -> bool:
    """Whether a node of a freshly exported program writes to a buffer, or to a view of one."""

    def tensors(found: Any) -> list[torch.Tensor]:
        values = (compat.example_value(x) for x in leaves(found) if isinstance(x, fx.Node))
        return [x for x in values if isinstance(x, torch.Tensor) and x.layout is torch.strided]

    names = program.graph_signature.inputs_to_buffers
    buffers = tensors([x for x in program.graph.find_nodes(op="placeholder") if x.name in names])
    written = [written_by(x.target, in_schema_order(x.target, x.args, x.kwargs)) for x in nodes]
    return any(compat.share_storage(x, buffer) for x in tensors(written) for buffer in buffers)
