"""Compiles a batch of samples as one program for a target. It gives a function that runs and
checks them all, and one that says whether PyTorch's guards admit other sizes."""

import consumers
import torch
import torch.fx.experimental._config as shape_config
from exporting import run_text
from torch.export import Dim

import rushlight
from conformance.compare import WrongAnswerError, copies
from rushlight.frontend.backend import backend

NATIVE = ("cpu", "reference")
DIALECTS = ("linalg", "stablehlo", "tosa")


class UntraceableError(Exception):
    """PyTorch itself cannot capture the sample."""


def _all_of(functions):
    def batch(groups):
        return [function(*tensors) for function, tensors in zip(functions, groups, strict=True)]

    return batch


def capture_is_wrong(functions, cases, dynamic):
    """Whether Dynamo's graph differs from eager even when PyTorch runs it."""
    torch.compiler.reset()
    compiled = torch.compile(_all_of(functions), backend="eager", fullgraph=True, dynamic=dynamic)
    try:
        for case, result in zip(cases, compiled([copies(x.tensors) for x in cases]), strict=True):
            case.check(result)
    except (RuntimeError, WrongAnswerError):
        return True
    return False


def native(functions, target, dynamic, fallback):
    graphs = []

    def counting(module, inputs):
        graphs.append(module)
        return backend(module, inputs, options={"target": target, "fallback": fallback})

    torch.compiler.reset()
    compiled = torch.compile(_all_of(functions), backend=counting, fullgraph=True, dynamic=dynamic)

    def call(groups):
        settings = {"error_on_recompile": bool(graphs), "allow_rnn": True}
        with shape_config.patch(use_duck_shape=False), torch._dynamo.config.patch(settings):
            return compiled(groups)

    def run(cases):
        groups = [copies(case.tensors) for case in cases]
        try:
            results = call(groups)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None
        except Exception as error:
            if not graphs:
                raise UntraceableError(str(error)) from None
            raise
        for case, result, afterwards in zip(cases, results, groups, strict=True):
            case.check(result, afterwards)

    def admits(cases):
        try:
            call([copies(case.tensors) for case in cases])
        except torch._dynamo.exc.RecompileError:
            return False
        return True

    return run, admits


def dialect(functions, target, dynamic, cases):
    groups = [copies(case.tensors) for case in cases]
    module = torch.nn.Module()
    module.forward = _all_of(functions)
    owners = (function.__globals__["function"] for function in functions)
    module.held = torch.nn.ModuleList(x for x in owners if isinstance(x, torch.nn.Module))
    shapes = [[[(Dim.AUTO,) * x.dim() for x in group] for group in groups]] if dynamic else None
    try:
        exported = torch.export.export(module, (groups,), dynamic_shapes=shapes)
    except Exception as error:
        raise UntraceableError(str(error)) from None
    program = rushlight.export(exported)
    text = program.to_mlir(target)
    consume, snapshot = consumers.consumer(text, target), program._snapshot
    further = [torch.tensor(x.array) for x in snapshot.state]
    further[:0] = [torch.tensor(1)] * snapshot.draws

    def admits(cases):
        try:
            program.specialize([case.tensors for case in cases])
        except rushlight.InputError:
            return False
        return True

    def run(cases):
        groups = [case.tensors for case in cases]
        program.specialize(groups)
        like = [torch.as_tensor(x) for case in cases for x in case.results if x is not None]
        results = iter(run_text(consume, groups, further, like=like, cut=True))
        for case in cases:
            pairs = ((x, x is not None and next(results)) for x in case.results)
            case.check([y if isinstance(x, torch.Tensor) else x and y.item() for x, y in pairs])

    return run, admits
