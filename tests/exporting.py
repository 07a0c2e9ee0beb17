"""Exports a function, and compares what a consumer or an executable makes of it with eager."""

import copy

import torch
from consumers import consumer
from harness import assert_same
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import rushlight
from rushlight.frontend.torch.tensors import to_array, to_tensor


def export_dynamic(function, args, **settings):
    shapes = torch.export.ShapesCollection()
    for x in tree_leaves(args):
        if isinstance(x, torch.Tensor):
            shapes[x] = (Dim.AUTO,) * x.dim()
    return rushlight.export(function, args, dynamic_shapes=shapes, **settings)


def run_text(run, *args, like, cut=False):
    """A consumer's results as tensors with the dtypes of `like`, which MLIR may spell signless."""
    arrays = [to_array(torch.as_tensor(x)) for x in tree_leaves(args)]
    results = [to_tensor(x.copy()) for x in run(*arrays)[: len(like) if cut else None]]
    results = [
        torch.complex(x[..., 0], x[..., 1]) if y.is_complex() else x
        for x, y in zip(results, like, strict=True)
    ]
    return [
        x.view(y.dtype) if not y.is_floating_point() and x.itemsize == y.itemsize else x
        for x, y in zip(results, like, strict=True)
    ]


def run_without_empty_tensors(run, *args, like, cut=False):
    """`run_text` for a text that was written with `drop_empty`."""
    args = [x for x in tree_leaves(args) if torch.as_tensor(x).numel()]
    results = iter(run_text(run, *args, like=[x for x in like if x.numel()], cut=cut))
    return [next(results) if x.numel() else torch.empty_like(x) for x in like]


def check_text(text, dialect, function, *calls, run=None, mutated=(), **tolerances):
    """In each call, one text gives eager's results and the new `mutated` arguments."""
    run = run or consumer(text, dialect)
    for args in calls:
        theirs = copy.deepcopy(args)
        with torch.no_grad():
            expected = [*tree_leaves(function(*theirs)), *(theirs[k] for k in mutated)]
        expected = [torch.as_tensor(x) for x in expected if x is not None]
        assert_same(run_text(run, *args, like=expected), expected, **tolerances)


def check_export(function, *calls, dialect, **settings):
    """With every size dynamic if there are several calls, and static if there is one."""
    first = copy.deepcopy(calls[0])
    program = (export_dynamic if len(calls) > 1 else rushlight.export)(function, first)
    text = program.to_mlir(dialect)
    check_text(text, dialect, function, *calls, **settings)
    return text
