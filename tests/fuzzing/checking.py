"""Runs a program in eager, on the interpreter and on the CPU; and shrinks one that fails."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from graphs import fenced
from harness import Compiled, assert_same
from lazily import moved, random_steps
from torch.utils._pytree import tree_map_only

from fuzzing.recording import recorded
from rushlight import lazy, pipeline
from rushlight.frontend import compat
from rushlight.frontend.tensors import DTYPES, to_tensor
from rushlight.ir.types import TensorType
from rushlight.passes.split import is_barrier


def _fenced_tensor(shape, strides, dtype):
    """The page after its last element cannot be touched."""
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    return to_tensor(fenced(TensorType(DTYPES[dtype], tuple(shape)), tuple(strides), {}))


class _OnBothTargets:
    """In the place of `compile_graph`, so that one capture serves the interpreter and the CPU."""

    def __init__(self, targets, primitives):
        self._targets = targets
        self.target, self.primitives, self._compile = None, primitives, pipeline.compile_graph

    def __call__(self, graph, layout, target, dump, device=None):
        self.primitives.update(getattr(x.op, "function", type(x.op).__name__) for x in graph.walk())
        if any(map(is_barrier, graph.walk())):  # Its straight pieces come back here.
            return self._compile(graph, layout, target, dump)
        each = {x: self._compile(graph, layout, x, dump) for x in self._targets}
        return SimpleNamespace(symbols=graph.symbols, run=lambda *x: each[self.target].run(*x))


def check(program, primitives=None, targets=("reference", "cpu")):
    """Raises if the three disagree. `primitives` gathers the names of those that were compiled."""
    function, both = (
        program.function(),
        _OnBothTargets(targets, set() if primitives is None else primitives),
    )
    with (
        torch.no_grad(),
        mock.patch.object(pipeline, "compile_graph", both),
        mock.patch.object(compat, "empty_strided", _fenced_tensor),
    ):
        if program.needs_dynamo:
            compiled = Compiled(function, "cpu", program.is_dynamic)
        else:
            compiled = recorded(function, program.arguments(0))
        for call in range(1 + program.is_dynamic):
            theirs = program.arguments(call)
            expected = function(*theirs)
            for both.target in targets:
                ours = [
                    _fenced_tensor(x.shape, x.stride(), x.dtype).copy_(x)
                    for x in program.arguments(call)
                ]
                actual = compiled(*ours), ours
                assert_same(actual, (expected, theirs), msg=lambda text: f"{both.target}: {text}")


def check_lazily(program):
    """Steps are marked at random points. Its second sizes make the first ones symbolic."""
    lazy.configure(target="cpu", fallback="error")
    function = program.function()
    for call in range(1 + program.is_dynamic):
        ours, theirs = moved(program.arguments(call)), program.arguments(call)
        with torch.no_grad(), torch.device("lazy"), random_steps(str(program), 0.08):
            actual = tree_map_only(torch.Tensor, torch.Tensor.cpu, (function(*ours), ours))
        assert_same(actual, (function(*theirs), theirs))


def failure(program, check=check):
    """The error that Rushlight is to blame for, if there is one."""
    try:
        for call in range(2):
            program.function()(*program.arguments(call))
    except Exception:
        return None  # Shrinking has made it invalid.
    try:
        check(program)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        return error.inner_exception
    except torch._dynamo.exc.TorchDynamoException:
        return None  # PyTorch cannot trace it.
    except Exception as error:
        return error
    return None


def shrunk(program, check=check):
    """A program that fails in the same way, from which no result or statement can be dropped."""
    kind = type(failure(program, check))
    while True:
        before = program
        for name in program.results:
            smaller = replace(program, results=[x for x in program.results if x != name])
            program = smaller if type(failure(smaller, check)) is kind else program
        for statement in reversed(program.statements):
            smaller = replace(program, statements=[x for x in program.statements if x != statement])
            program = smaller if type(failure(smaller, check)) is kind else program
        if program == before:
            return program
