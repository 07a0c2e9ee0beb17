"""Turns the text of Triton kernels into what can be launched: binaries, or interpreted functions.

Triton's own launch works out a kernel's specialisation each time. Here a `Variant` states it, once
for each set of sizes, so a launch goes straight to the binary, and kernels compile in parallel.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from rushlight.errors import UnsupportedError
from rushlight.ir import DType
from rushlight.support.collector import uncollected
from rushlight.support.platform import usable_cpus

ALIGNMENT = 16
"""Triton vectorises an access if it knows that the address and the sizes are multiples of this."""
_POINTEES = {DType.bool: "i8", DType.f16: "fp16", DType.f32: "fp32", DType.f64: "fp64"}
COMPILED: dict[tuple[Variant, str], Any] = {}


class Variant(NamedTuple):
    """All that a kernel's binary depends on, besides the GPU."""

    text: str
    pointees: tuple[DType, ...]
    aligned: tuple[bool, ...]
    """For each pointer and then each scalar, whether it is a multiple of `ALIGNMENT`."""
    has_small_indices: bool
    precision: str | None
    warps: int
    stages: int

    @property
    def constants(self) -> tuple[Any, ...]:
        """The kernel's last arguments, `INDEX` and any `PRECISION`."""
        index = library().tl.int32 if self.has_small_indices else library().tl.int64
        return index, *filter(None, [self.precision])


@functools.cache
def library() -> Any:
    try:
        from rushlight.targets.triton import library
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'the "triton" target needs {error.name}: install Rushlight with its "triton" extra'
        ) from None
    return library


def load(text: str) -> dict[str, Any]:
    """Executes a module's text. Triton reads a kernel's source back, so it goes in `linecache`."""
    library()
    name = f"<rushlight {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), scope := {"__name__": "rushlight_kernels"})
    return scope


def compile_variant(function: Any, variant: Variant, gpu: Any, shared_bytes: int) -> Any:
    """The binary for Triton's `GPUTarget`, with as many of its stages as shared memory holds."""
    triton, names = library().triton, function.arg_names
    types = [f"*{_POINTEES.get(x, x.name)}" for x in variant.pointees]
    types += ["i64"] * (len(variant.aligned) - len(types))
    constants = dict(zip(names[len(types) :], variant.constants, strict=True))
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    known = {(k,): [["tt.divisibility", ALIGNMENT]] for k, x in enumerate(variant.aligned) if x}
    source = triton.compiler.ASTSource(function, signature, constants, known)
    # Every op rounds its result, and keeps a subnormal one, as in eager.
    options: dict[str, Any] = {"num_warps": variant.warps, "enable_fp_fusion": False}
    options |= {"enable_reflect_ftz": False} if gpu.backend == "cuda" else {}
    for stages in range(variant.stages, 0, -1):
        binary = triton.compile(source, gpu, options | {"num_stages": stages})
        if binary.metadata.shared <= shared_bytes:
            break
    return binary


def binaries(wanted: Iterable[tuple[Any, Variant]], device: str) -> dict[Variant, Any]:
    """The binaries of these functions for the current GPU, which has this name."""
    functions, driver = (
        {variant: x for x, variant in wanted},
        library().triton.runtime.driver.active,
    )
    if missing := [x for x in functions if (x, device) not in COMPILED]:
        gpu, properties = driver.get_current_target(), driver.utils.get_device_properties
        room = properties(driver.get_current_device())["max_shared_mem"]
        # In CPython 3.11, a collection within `ast.parse` lets another thread corrupt its state.
        with uncollected(), ThreadPoolExecutor(min(len(missing), usable_cpus(), 16)) as pool:
            made = pool.map(lambda x: compile_variant(functions[x], x, gpu, room), missing)
            COMPILED.update(zip(((x, device) for x in missing), made, strict=True))
    return {x: COMPILED[x, device] for x in functions}


def current_stream(index: int) -> Any:
    return library().triton.runtime.driver.active.get_current_stream(index)
