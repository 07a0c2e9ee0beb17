"""C export: the table of services that an object file brings, since no runtime gives it one."""

from __future__ import annotations

from rushlight.runtime.threads import PATIENT, POSIX_FUNCTIONS
from rushlight.support.platform.abi import Abi
from rushlight.targets.cpu.codegen.llvm import I32, I64, PTR, VOID, Module

SERVICES = "services"
_SIGNATURES = {
    "clock_gettime": (I32, I32, PTR),
    "pthread_self": (I64,),
    "sched_yield": (I32,),
    "usleep": (I32, I32),
    "pthread_create": (I32, PTR, I64, PTR, PTR),
    "pthread_join": (I32, I64, I64),
}


def write_services(module: Module, abi: Abi) -> None:
    """Defines the table that `runtime.threads.Service` describes."""
    if abi.adapters:
        module.definitions[abi.adapters] = abi.adapter_text(in_object_file=True)
    else:
        for name, (result, *parameters) in _SIGNATURES.items():
            module.definitions[name] = (
                f"declare {result} @{name}({', '.join(map(str, parameters))})"
            )
    _write_spawn(module, abi)
    words = [f'ptr @"{name}"' for name in ("spawn", *map(abi.function, POSIX_FUNCTIONS))]
    words += [f"i64 {n}" for n in (abi.monotonic_clock, *PATIENT)]
    type = ", ".join(x[:3] for x in words)
    table = f"@{SERVICES} = internal constant {{{type}}} {{{', '.join(words)}}}"
    module.definitions[SERVICES] = table


def _write_spawn(module: Module, abi: Abi) -> None:
    """`spawn` does as `GOMP_parallel` does, on threads that last for one call, so that the object
    needs no library and no state. The others cover for one that fails to start."""
    b = module.function("spawn", VOID, PTR, PTR, I32, I32)
    function, job, threads, flags = b.parameters
    create, join = (b.symbol(abi.function(x)) for x in ("pthread_create", "pthread_join"))
    with b.when(threads <= 1):
        b.call(function, VOID, job)
        b.leave()
    handle, null = b.allocate(I64), b.constant(I64, 0)
    failed = b.call(create, I32, handle, null, function, job)
    b.call(b.symbol("spawn"), VOID, function, job, threads - 1, flags)
    with b.when(failed.equals(0)):
        b.call(join, I32, b.load(I64, handle), null)
    b.finish()
