"""Code for macOS on Apple silicon, checked on any system.

Apple's calling convention is Linux's for all that generated code calls, so `make test-arm` also
links this code and runs it. The slow test needs Debian's lld.
"""

import ctypes
import os
import platform
import re
import struct
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import llvmlite.binding as llvm
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same
from torch.export import Dim

import rushlight
from rushlight.runtime import native, threads
from rushlight.support.platform import abi, linking, system
from rushlight.support.platform.linking import Linked
from rushlight.targets.cpu import c_object, entry, machine
from rushlight.targets.cpu.codegen.assemble import _target_machine, assemble

IN_PROCESS = replace(machine.named("apple-m1"), triple="arm64-apple-darwin25.1.0")
"""LLVM gives a process the version of the kernel, and this one is macOS 26's."""
THREADS = "clock_gettime pthread_create pthread_join pthread_self sched_yield usleep"
LIBSYSTEM = {*linking.C_FUNCTIONS, *THREADS.split(), "malloc", "free"}
LIBSYSTEM |= {"bzero", "__sincos_stret", "__sincosf_stret"}  # LLVM calls these only on Darwin.
LC_SYMTAB, LC_BUILD_VERSION = 0x2, 0x32
on_arm = pytest.mark.skipif(
    platform.machine() not in ("aarch64", "arm64") or not machine.host().has("dotprod"),
    reason="the code is for Arm, with dot products",
)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.project = torch.nn.Conv2d(8, 16, 3), torch.nn.Linear(16, 48)
        self.register_buffer("levels", torch.randint(-128, 128, (72, 32), dtype=torch.int8))

    def forward(self, x):
        tokens = self.project(self.convolution(x).flatten(2).mT)
        attended = F.scaled_dot_product_attention(*tokens[:, None].chunk(3, -1))
        angles = x.double() * 1e12
        waves = angles.sin() * angles.cos() + x.double().erf() + angles.fmod(3)
        return attended, waves, torch._int_mm((x * 20).char().view(-1, 72), self.levels)


def images(count):
    return torch.randn(count, 8, 9, 9).clamp(-6, 6)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Network().requires_grad_(False)


@pytest.fixture(scope="module")
def program(model):
    return rushlight.export(model, (images(4),), dynamic_shapes=[{0: Dim("batch", max=64)}])


@pytest.fixture(scope="module")
def saved(program, tmp_path_factory):
    """An object file, and the loop program that it was compiled from."""
    path = tmp_path_factory.mktemp("macos") / "model.o"
    with mock.patch.object(c_object, "generate", wraps=c_object.generate) as generate:
        program.save_object(path, "apple-m1")
    return SimpleNamespace(path=path, code=path.read_bytes(), loops=generate.call_args.args[0])


def load_commands(code):
    """The contents of each load command of a 64-bit Mach-O file, by its kind."""
    commands, start = {}, 32
    for _ in range(struct.unpack_from("<I", code, 16)[0]):
        kind, length = struct.unpack_from("<2I", code, start)
        commands[kind] = code[start + 8 : start + length]
        start += length
    return commands


def external_symbols(code):
    """Those that it defines, and those that it needs, without Mach-O's underscore."""
    start, count, strings, _ = struct.unpack("<4I", load_commands(code)[LC_SYMTAB])
    defined, needed = set(), set()
    for name, kind in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
        text = code[strings + name : code.index(0, strings + name)].decode()
        if kind & 1:
            (defined if kind & 0xE else needed).add(text.removeprefix("_"))
    return defined, needed


def check_header(code, macos):
    magic, cpu, subtype, kind = struct.unpack_from("<4I", code)
    assert (magic, cpu, subtype, kind) == (0xFEEDFACF, 0x0100000C, 0, 1)  # An object, for arm64.
    assert struct.unpack_from("<2I", load_commands(code)[LC_BUILD_VERSION]) == (1, macos << 16)


def sections(code):
    return {x.name().decode() for x in llvm.ObjectFileRef.from_data(code).sections()}


def test_code_for_the_process_obeys_apples_rules(saved):
    module, _ = entry.generate(saved.loops, IN_PROCESS)
    code = assemble(module, IN_PROCESS)
    text = _target_machine(IN_PROCESS).emit_assembly(llvm.parse_assembly(str(module)))
    check_header(code, macos=26)
    defined, needed = external_symbols(code)
    assert defined == {native.ENTRY} and needed and needed <= LIBSYSTEM - {*THREADS.split()}
    # Nothing is written to, and there are no unwind tables for JITLink to register.
    assert sections(code) <= {"__text", "__const", "__literal8", "__literal16"}
    assert re.search(r"^\tsdot", text, re.M) and re.search(r"^\tfmla", text, re.M)
    assert not re.search(r"\b[wx]18\b", text)  # The kernel may clear it at any time.
    # The frame pointer always points at a frame record.
    assert set(re.findall(r"^\t\w+\t[wx]29, (\w+)", text, re.M)) <= {"sp", "x30"}


def test_an_object_file_needs_only_libsystem(saved):
    check_header(saved.code, macos=12)
    defined, needed = external_symbols(saved.code)
    assert defined == {"model_run", "model_workspace_bytes", "model_output_shapes"}
    assert "pthread_create" in needed and needed <= LIBSYSTEM
    assert "It needs only libSystem." in saved.path.with_suffix(".h").read_text("utf-8")


@pytest.mark.slow
def test_an_object_file_links_into_a_library(saved, tmp_path):
    symbols = ", ".join(["dyld_stub_binder", *(f"_{x}" for x in sorted(LIBSYSTEM))])
    (tmp_path / "libSystem.tbd").write_text(
        "--- !tapi-tbd\ntbd-version: 4\ntargets: [arm64-macos]\n"
        "install-name: /usr/lib/libSystem.B.dylib\n"
        f"exports:\n  - targets: [arm64-macos]\n    symbols: [{symbols}]\n...\n",
        "ascii",
    )
    linker = ["ld"] if sys.platform == "darwin" else ["ld.lld", "-flavor", "darwin"]
    flags = "-dylib -arch arm64 -platform_version macos 12.0 12.0 -fatal_warnings -L. -lSystem"
    subprocess.run([*linker, *flags.split(), saved.path], cwd=tmp_path, check=True)
    assert "model_run" in external_symbols((tmp_path / "a.out").read_bytes())[0]


def link_macho(code, names, imports=None):
    """JITLink goes by the object's format. Only on macOS does it add the underscores itself."""
    if linking.ABI is abi.MACOS:
        return Linked(code, names, imports)
    imports = imports or {x: system.c_function(x) for x in external_symbols(code)[1]}
    return Linked(code, [f"_{x}" for x in names], {f"_{x}": at for x, at in imports.items()})


@on_arm
def test_code_for_the_process_runs(model, program, monkeypatch):
    monkeypatch.setattr(machine, "host", lambda: IN_PROCESS)
    monkeypatch.setattr(native, "Linked", link_macho)
    run = program.compile()
    for x in (images(3), images(40)):
        assert_same(run(x), model(x))


@on_arm
def test_an_object_file_runs_on_threads_of_its_own(model, saved):
    library = link_macho(saved.code, ["model_run"])
    parameters = *[ctypes.c_void_p] * 6, ctypes.c_int64, ctypes.c_int
    run = ctypes.CFUNCTYPE(ctypes.c_char_p, *parameters)(*library.addresses)
    for x in (images(3), images(40)):
        expected, sizes = model(x), torch.tensor(len(x))
        found = tuple(y.new_zeros(y.shape) for y in expected)
        assert run(*(y.data_ptr() for y in (sizes, x, *found)), None, 0, 2) is None
        assert_same(found, expected)


@on_arm
def test_the_threads_for_a_process_without_pytorch_run(monkeypatch):
    monkeypatch.setattr(linking, "TRIPLE", IN_PROCESS.triple)
    monkeypatch.setattr(linking, "Linked", link_macho)
    Job, barrier, arrived = ctypes.CFUNCTYPE(None, ctypes.c_void_p), threading.Barrier(3), []
    Parallel = ctypes.CFUNCTYPE(None, Job, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
    parallel = Parallel(threads._standing_pool.__wrapped__())
    parallel(Job(lambda _: arrived.append(barrier.wait(60))), None, 3, 0)
    assert sorted(arrived) == [0, 1, 2]


@pytest.fixture
def posix():
    if sys.platform == "win32":
        pytest.skip("it needs POSIX's modules")
    from rushlight.support.platform import posix

    posix.sysctl.cache_clear()
    yield posix
    posix.sysctl.cache_clear()


def kernel_with(values):
    """A stand-in for `sysctlbyname`, which writes 32 bits or fails."""

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t)
    def sysctlbyname(name, value, length, new, new_length):
        if name.decode() not in values or new or new_length:
            return -1
        ctypes.c_uint32.from_address(value).value = values[name.decode()]
        ctypes.c_size_t.from_address(length).value = 4
        return 0

    return SimpleNamespace(sysctlbyname=sysctlbyname)


def chip(cores, l2_bytes, sharers, **features):
    cluster = {"physicalcpu": cores, "l2cachesize": l2_bytes, "cpusperl2": sharers}
    values = {f"hw.perflevel0.{name}": n for name, n in cluster.items()}
    return values | {f"hw.optional.arm.FEAT_{name}": n for name, n in features.items()}


@pytest.mark.parametrize(
    ("values", "cpus", "l2_bytes", "features"),
    [
        (chip(8, 12 << 20, 4, DotProd=1, I8MM=0, BF16=0), 8, 3 << 20, "dotprod"),
        (chip(4, 16 << 20, 4, DotProd=1, I8MM=1, BF16=1), 4, 4 << 20, "dotprod i8mm bf16"),
        ({}, 10, None, ""),
    ],
    ids=["M1 Max", "M4", "a kernel that says nothing"],
)
def test_what_the_kernel_says_of_the_chip(values, cpus, l2_bytes, features, posix, monkeypatch):
    monkeypatch.setattr(posix, "_process", kernel_with(values))
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    mac = posix.MacOS()
    assert (mac.allowed_cpus(), mac.fast_cpus(), mac.l2_bytes()) == (10, cpus, l2_bytes)
    assert mac.arm_features() == features.split()


def test_openmp_is_sought_through_pytorchs_library_and_never_loaded(posix, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda *args, mode: (*args, mode))
    library = os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.dylib")
    assert [*posix.MacOS().openmp_libraries()] == [(library, os.RTLD_NOLOAD | os.RTLD_LOCAL)]
    monkeypatch.setitem(sys.modules, "torch", None)
    assert not [*posix.MacOS().openmp_libraries()]
