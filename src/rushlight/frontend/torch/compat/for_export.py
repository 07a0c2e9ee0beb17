"""What `rushlight.export` alone needs of PyTorch's private side."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from rushlight.frontend.torch.compat import CPU, all_nodes, needed_by

_T = TypeVar("_T", bound=torch.Tensor)
_needed = needed_by("rushlight.export")


@_needed
def replaced(shape_env: Any, symbol: Any) -> Any:
    """What PyTorch has since replaced a sympy symbol with. Earlier guards still name the symbol."""
    return shape_env.replace(symbol)


@_needed
def exported_guards(program: torch.export.ExportedProgram) -> list[str]:
    """The program's guards, as Python conditions that call each argument `L['name']`."""
    return list(program._guards_code)


@_needed
def without_transforms(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The program with `vmap` and its kin carried out. PyTorch exports them as changes of state."""
    homes = {getattr(x.target, "__module__", None) for x in all_nodes(program.graph_module)}
    if "torch._functorch.predispatch" not in homes:
        return program
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About its own code.
        plain: torch.export.ExportedProgram = program.run_decompositions({})
    plain._guards_code = [*dict.fromkeys(program._guards_code + plain._guards_code)]
    plain._example_inputs = program.example_inputs
    return plain


@_needed
def hollow_like(x: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with the same sizes and strides, whose storage is empty. Nothing may read it."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._DisablePythonDispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        empty = torch.empty(0, dtype=x.dtype, device="cpu")
        hollow: torch.Tensor = torch.ops.aten._reshape_alias(empty, x.shape, x.stride())
    return hollow.requires_grad_(x.requires_grad)


@_needed
def off_meta(
    program: torch.export.ExportedProgram, stand_in: Callable[[Any], Any]
) -> torch.export.ExportedProgram:
    """If a program was traced on the meta device, a copy for the CPU that holds stand-ins."""
    inputs = (x.meta.get("val") for x in program.graph.find_nodes(op="placeholder"))
    if not any(isinstance(x, torch.Tensor) and x.is_meta for x in inputs):
        return program

    def moved(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.is_meta and is_fake(x):
            with x.fake_mode:  # type: ignore[attr-defined]
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
        return torch.device("cpu") if isinstance(x, torch.device) and x.type == "meta" else x

    twin = copy.copy(program)
    twin._state_dict = {name: stand_in(x) for name, x in program.state_dict.items()}
    twin._constants = {name: stand_in(x) for name, x in program.constants.items()}
    twin._graph_module = copy.deepcopy(program.graph_module)
    for node in all_nodes(twin.graph_module):
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        node.meta["val"] = torch.fx.node.map_aggregate(node.meta.get("val"), moved)
    twin.graph_module.recompile()
    return twin


@_needed
def dim_names(shape_env: Any) -> dict[Any, str]:
    """The name of the `torch.export.Dim` behind each sympy symbol that has one."""
    names = shape_env.source_name_to_debug_name
    sources = shape_env.var_to_sources.items()
    return {s: names[x.name] for s, places in sources for x in places[:1] if x.name in names}


@_needed
def own_shape_env(shape_env: Any) -> Any:
    """A copy of an exported program's `ShapeEnv`, in which tracing can learn further guards.

    The program's own is frozen, and would quietly drop them.
    """

    def copied(x: Any) -> Any:
        if not isinstance(x, list | dict | set):
            return x
        twin = copy.copy(x)
        if isinstance(x, dict):
            for key, item in x.items():
                twin[key] = copied(item)  # type: ignore[index]
        return twin

    twin = object.__new__(type(shape_env))
    vars(twin).update({name: copied(x) for name, x in vars(shape_env).items()})
    twin.frozen = False
    twin.fake_tensor_cache.clear()
    return twin


@_needed
def assume_at_least_two(size: torch.SymInt) -> None:
    """Trace as if a size were at least 2, as export did. A loaded program has forgotten that."""
    shape_env, symbol = size.node.shape_env, size.node.expr
    if symbol.is_Symbol and (size.node.hint or 0) >= 2:
        shape_env.constrain_symbol_range(symbol, 2, shape_env.var_to_range[symbol].upper)


@contextlib.contextmanager
def without_libraries() -> Iterator[None]:
    """Choosing a library for a convolution would add needless guards, such as `batch < 16`."""
    with torch.backends.mkldnn.flags(False, None, None, None), torch.backends.nnpack.flags(False):
        yield


@_needed
def share_contents(module: torch.nn.Module, owner: torch.nn.Module) -> None:
    """Give a module another's parameters, buffers and children, under the same names."""
    for table in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(module)[table] = vars(owner)[table]


@_needed
def undo_write(tensor: torch.Tensor, value: torch.Tensor, version: int) -> None:
    """Give a tensor back its value and its version."""
    tensor.data.copy_(value)
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_making_fakes(frame: FrameType) -> bool:
    """Whether the frame is that of PyTorch making a fake of an example, and not the model's."""
    return bool(frame.f_globals.get("__name__") == "torch._subclasses.meta_utils")


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


@_needed
def new_shape_env() -> Any:
    return ShapeEnv(duck_shape=False, specialize_zero_one=False)


@_needed
def new_size(shape_env: Any, name: str, least: float, most: float, hint: int) -> torch.SymInt:
    positive = True if least > 0 else None
    symbol = shape_env.create_symbol(hint, LocalSource(name), DimDynamic.DYNAMIC, positive=positive)
    most = most if isinstance(most, int) else shape_env.var_to_range[symbol].upper
    shape_env.constrain_symbol_range(symbol, least, most)
    size: torch.SymInt = shape_env.create_symintnode(symbol, hint=hint)
    return size


def without_memory(kind: type[_T], shape: Sequence[int], dtype: torch.dtype) -> _T:
    """A tensor of a subclass that has `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=CPU)


@contextlib.contextmanager
def as_if_exporting() -> Iterator[None]:
    """Libraries then leave out what they do only to look at data, and nothing is compiled."""
    flags = vars(torch.compiler)
    before = {name: flags[name] for name in ("_is_compiling_flag", "_is_exporting_flag")}
    with torch.compiler.set_stance("force_eager"):
        try:
            flags.update(dict.fromkeys(before, True))
            yield
        finally:
            flags.update(before)
