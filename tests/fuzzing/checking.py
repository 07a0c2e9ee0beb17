"""Runs a program in eager, on the interpreter and on the CPU; and shrinks one that fails."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch
from graphs import fenced
from harness import Compiled, assert_same

from rushlight import pipeline
from rushlight.frontend import compat
from rushlight.frontend.tensors import DTYPES, to_tensor
from rushlight.ir.types import TensorType


def _fenced_tensor(shape, strides, dtype):
    """The page after its last element cannot be touched."""
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    return to_tensor(fenced(TensorType(DTYPES[dtype], tuple(shape)), tuple(strides), {}))


def check(program, fences=True, primitives=None):
    """Raises if the three disagree. `primitives` gathers the names of those that were compiled."""
    function = program.function()

    def noting(graph, verify=pipeline.verify):
        if primitives is not None:
            primitives.update(getattr(x.op, "function", type(x.op).__name__) for x in graph.walk())
        return verify(graph)

    dynamic = any(isinstance(size, str) for _, shape, _ in program.inputs for size in shape)
    compiled = Compiled(function, ["reference", "cpu"], dynamic)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(mock.patch.object(pipeline, "verify", noting))
        if fences:
            stack.enter_context(mock.patch.object(compat, "empty_strided", _fenced_tensor))
        for call in range(1 + dynamic):
            theirs = program.arguments(call)
            expected = function(*theirs)
            for compiled.target in ("reference", "cpu"):
                ours = program.arguments(call)
                if fences:
                    ours = [_fenced_tensor(x.shape, x.stride(), x.dtype).copy_(x) for x in ours]
                assert_same(
                    (compiled(*ours), ours),
                    (expected, theirs),
                    msg=lambda text: f"{compiled.target}: {text}",
                )


def failure(program, **settings):
    """The error that Rushlight is to blame for, if there is one."""
    try:
        for call in range(2):
            program.function()(*program.arguments(call))
    except Exception:
        return None  # Shrinking has made it invalid.
    try:
        check(program, **settings)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        return error.inner_exception
    except torch._dynamo.exc.TorchDynamoException:
        return None  # PyTorch cannot trace it.
    except Exception as error:
        return error
    return None


def shrunk(program):
    """A program that fails in the same way, from which no result or statement can be dropped."""
    kind = type(failure(program))
    while True:
        before = program
        for name in program.results:
            smaller = replace(program, results=[x for x in program.results if x != name])
            program = smaller if type(failure(smaller)) is kind else program
        for statement in reversed(program.statements):
            smaller = replace(program, statements=[x for x in program.statements if x != statement])
            program = smaller if type(failure(smaller)) is kind else program
        if program == before:
            return program
