"""What differs between operating systems: linking, threads, files that are in use, and text."""

import ctypes
import gc
import json
import os
import re
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import generating
import numpy as np
import pytest
import torch
from graphs import compile_for_cpu, graph_of, row_major, run, tensor
from harness import assert_same
from systems import WINDOWS, child_environment, let_others_write, resident_bytes, set_access

import rushlight
from rushlight import ops, pipeline
from rushlight.ir import DType
from rushlight.ir.graph import apply
from rushlight.ir.pointwise import FUNCTIONS, Convert, Map
from rushlight.ir.sizes import Symbol
from rushlight.runtime import cache
from rushlight.support.dump import Dump
from rushlight.support.files import replacing
from rushlight.support.platform import linking, system
from rushlight.targets.cpu import machine
from rushlight.targets.cpu.codegen.assemble import assemble
from rushlight.targets.cpu.codegen.llvm import I64, Module
from rushlight.targets.cpu.target import CpuTarget

ODD = "my modèle 模型"
N = Symbol("n", 1, hint=300)
slow_elsewhere = pytest.mark.windows if WINDOWS else pytest.mark.slow
"""For a test that takes long, and that Windows needs most."""


def test_only_the_platform_package_knows_the_system():
    names = r"sys\.platform|os\.(name|fork|register_at_fork|get\w*id|sched_\w+|sysconf|uname)\b"
    names += r"|import (fcntl|msvcrt|_winapi|winreg|resource|pwd|termios|shlex)\b|[CW]\w*DLL\("
    names += r"|ctypes\.\w+dll|mmap\.(MADV|MAP|PROT)_|/(proc|sys)/|signal\.SIG(?!INT|_)"
    source = Path(rushlight.__file__).parent
    found = {
        f"{path.relative_to(source)}: {mention[0]}"
        for path in source.rglob("*.py")
        if path.parent != source / "support" / "platform"
        for mention in re.finditer(names, path.read_text("utf-8"))
    }
    assert not found


def undefined_symbols(elf):
    (start,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [*struct.iter_unpack("<4xI16xQQI20x", elf[start : start + 64 * count])]
    ((_, place, size, link),) = (x for x in sections if x[0] == 2)  # SHT_SYMTAB
    names = elf[sections[link][1] :]
    symbols = struct.iter_unpack("<I2xH16x", elf[place : place + size])
    return {names[k : names.index(0, k)].decode() for k, section in symbols if k and not section}


def every_pointwise_function(dtype):
    x, y = tensor(N, dtype=dtype), tensor(N, dtype=dtype)
    names = [name for name, function in FUNCTIONS.items() if dtype.kind in function.kinds]
    is_float8 = dtype.kind == "f" and dtype.bytes == 1  # Those are only converted.
    mapped = [apply(Map(f), *(x, y)[: FUNCTIONS[f].arity]) for f in names if not is_float8]
    return graph_of([x, y], mapped + [apply(Convert(to), x) for to in DType if to is not dtype])


@slow_elsewhere
@pytest.mark.parametrize("cpu", ["x86-64-v2", "x86-64-v3", "znver4"])
def test_code_for_windows_calls_only_what_the_linker_is_given(cpu):
    """MCJIT would end the process at any other name, or take it from any library."""
    target, called = CpuTarget(f"{cpu}-windows"), set()
    for graph in map(every_pointwise_function, DType):
        loops = pipeline.to_loops(graph, row_major(graph), target, Dump())
        called |= undefined_symbols(target.generate(loops, Dump())[0])
    assert {"erf", "fmod", "pow"} <= called <= {*linking.C_FUNCTIONS, "__chkstk"}


@slow_elsewhere
@pytest.mark.parametrize("dtype", [DType.f32, DType.f64], ids=str)
def test_calls_of_the_c_library_give_its_answers(dtype, monkeypatch):
    if linking.TRIPLE.startswith("x86"):  # It has the fewest instructions, and so the most calls.
        oldest = replace(machine.named("x86-64-v2"), triple=linking.TRIPLE)
        monkeypatch.setattr(machine, "host", lambda: oldest)
    x, y = tensor(N, dtype=dtype), tensor(N, dtype=dtype)
    functions = {name: f for name, f in FUNCTIONS.items() if "f" in f.kinds}
    graph = graph_of([x, y], [apply(Map(k), *(x, y)[: f.arity]) for k, f in functions.items()])
    program, numbers = compile_for_cpu(graph), np.random.default_rng(0)
    for n in (3, 1001):
        arrays = numbers.uniform(0.1, 9, (2, n)).astype(dtype.numpy)
        results = run(program, graph, row_major(graph), {N: n}, arrays)
        for result, function in zip(results, functions.values(), strict=True):
            expected = function.reference(*arrays[: function.arity]).astype(result.dtype)
            assert_same(torch.tensor(result), torch.tensor(expected))


def test_a_frame_of_many_pages_on_a_new_thread():
    """Windows grows a stack one page at a time, so `__chkstk` must touch each in turn."""
    module, words = Module(), 40_000
    b = module.function("deep", I64, I64, public=True)
    frame = b.allocate(I64, words)
    b.store(b.parameters[0], b.offset(frame, I64, b.parameters[0]))
    b.finish(b.load(I64, b.offset(frame, I64, 3)))
    code = assemble(module, machine.host())
    assert not WINDOWS or "__chkstk" in undefined_symbols(code)
    library = linking.Linked(code, ["deep"])
    deep = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(*library.addresses)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(deep, 3).result() == 3


@slow_elsewhere
def test_hundreds_of_dropped_compilations_leave_the_others_working():
    def compiled_and_checked(k):
        x = tensor(N)
        graph = graph_of([x], [ops.add(x, k)])
        program = compile_for_cpu(graph)

        def check():
            (result,) = run(program, graph, row_major(graph), {N: 5}, [np.ones(5, np.float32)], 1)
            assert result.tolist() == [k + 1] * 5

        check()
        return check

    kept = [check for k in range(200) if (check := compiled_and_checked(k)) and k % 20 == 0]
    gc.collect()
    for check in kept:
        check()


@slow_elsewhere
def test_code_that_is_dropped_gives_its_memory_back():
    x, target, sizes = tensor(N, N), CpuTarget(), []
    graph = graph_of([x], [ops.matmul(x, x)])
    code = target.generate(pipeline.to_loops(graph, row_major(graph), target, Dump()), Dump())
    for count in (100, 500):
        for _ in range(count):
            target.link(code)
        gc.collect()
        sizes.append(resident_bytes())
    assert sizes[1] - sizes[0] < 500 * (4 << 10)


def scaling(factor):
    weight = torch.eye(64) * factor
    return rushlight.export(lambda x: x @ weight, (torch.ones(64),)).compile()


SERVER = """
import sys, numpy, rushlight
run = rushlight.load(sys.argv[1])
for _ in sys.stdin:
    print(run(numpy.ones(64, "f4")).mean(), flush=True)
"""


def test_a_file_is_replaced_while_this_process_and_another_have_it_loaded(tmp_path):
    def answer():
        print(file=server.stdin, flush=True)
        return float(server.stdout.readline())

    path, x = tmp_path / f"{ODD}.rush", np.ones(64, np.float32)
    scaling(1).save(path)
    loaded, pipes = [rushlight.load(path)], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER, path], text=True, **pipes) as server:
        assert answer() == 1
        for factor in (2, 3):
            scaling(factor).save(path)
            loaded.append(rushlight.load(path))
        assert [run(x).mean() for run in loaded] == [1, 2, 3]
        loaded.clear()
        gc.collect()
        scaling(4).save(path)
        assert answer() == 1 and rushlight.load(path)(x).mean() == 4
    gc.collect()
    scaling(5).save(path)
    assert [*tmp_path.iterdir()] == [path]


def test_a_save_waits_for_a_reader_and_replaces_a_read_only_file(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    path.chmod(0o444)
    with path.open("rb") as reader:
        (timer := threading.Timer(0.1, reader.close)).start()
        with replacing(path) as new:
            new.write_bytes(b"new")
        timer.join()
    assert path.read_bytes() == b"new" and [*tmp_path.iterdir()] == [path]


def test_a_cache_that_others_may_write_to_is_neither_read_nor_written(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_CACHE_DIR", str(tmp_path / ODD))
    cache.write("a", b"code")
    assert cache.read("a") == b"code"
    let_others_write(folder := cache.private_folder())
    cache.write("b", b"code")
    assert cache.read("a") is None and os.listdir(folder) == ["a"]


@pytest.mark.windows
def test_a_new_cache_is_private_in_a_folder_that_all_share(tmp_path, monkeypatch):
    let_others_write(tmp_path)
    monkeypatch.setenv("RUSHLIGHT_CACHE_DIR", str(tmp_path))
    cache.write("a", b"code")
    assert cache.read("a") == b"code"


@pytest.mark.windows
@pytest.mark.parametrize(("rights", "is_private"), [("FRFX", True), ("FRFWFX", False)])
def test_others_may_read_a_private_folder(tmp_path, rights, is_private):
    set_access(tmp_path, f"(A;OICI;{rights};;;WD)")
    assert system.is_private(tmp_path) == is_private


COMMANDS = """
import json, sys
from rushlight.tools.command import main
for words in json.loads(sys.argv[1]):
    try:
        main(words)
    except SystemExit as end:
        print("status", end.code, flush=True)
"""


def commands(*lines, given=b"", **settings):
    """The bytes that they print to pipes. On Windows, Python would take a legacy code page."""
    done = subprocess.run(
        [sys.executable, "-c", COMMANDS, json.dumps(lines, default=str)],
        env=child_environment(PYTHONUTF8="0", **settings),
        input=given,
        capture_output=True,
    )
    assert done.returncode == 0 and b"\r" not in done.stdout, done.stderr
    return done.stdout.decode(), done.stderr.decode()


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("échelle重", torch.arange(3.0))

    def forward(self, x):
        return {"é結果": x * self.échelle重}


@slow_elsewhere
def test_every_command_with_spaces_accents_and_chinese_in_its_paths(tmp_path):
    (folder := tmp_path / ODD).mkdir()
    stem = folder / ODD
    model, saved, x = (f"{stem}.{suffix}" for suffix in ("pt2", "rush", "npy"))
    with open(model, "wb") as file:
        torch.export.save(torch.export.export(Scale(), (torch.ones(3),)), file)
    np.save(x, np.full(3, 2, np.float32))
    lines = [
        ["compile", model, "-o", saved],
        ["compile", model, "-o", f"{stem}.o"],
        *[["export", model, "-d", "stablehlo", "-o", f"{stem}.mlir"]] * 2,
        ["export", model, "-d", "linalg", "-o", f"{stem}.linalg"],
        ["export", model, "-d", "graph", "-o", f"{stem}.txt"],
        ["opt", f"{stem}.txt"],
        ["run", saved, x, "-o", f"{stem}.npz"],
        ["run", saved, x, "-o", f"{stem} 2.safetensors"],
        ["bench", saved, x, "--seconds", "0"],
        ["verify", model, x],
        ["explain", model, x, "--html", f"{stem}.html"],
        ["cache"],
        ["run", f"{stem}.gone"],
    ]
    places = {"RUSHLIGHT_CACHE_DIR": f"{stem} cache", "RUSHLIGHT_DUMP": f"{stem} dump"}
    printed, errors = commands(*lines, **places)
    assert re.findall(r"status (\d)", printed) == [*"0" * (len(lines) - 1), "1"], errors
    assert f"Wrote {saved} " in printed and "output.é結果: float32[3]" in printed
    assert f"{stem} cache" in printed and f"cannot read {stem}.gone: No such file" in errors
    assert np.load(f"{stem}.npz")["output.é結果"].tolist() == [0, 2, 4]
    texts = [p for p in folder.rglob("*") if p.suffix in (".txt", ".ll", ".h", ".mlir", ".html")]
    assert len(texts) > 9 and not [p for p in texts if "\r" in p.read_bytes().decode()]
    assert any(Path(f"{stem} cache").glob("*/*")) and not any(folder.rglob(".rushlight-*"))


@slow_elsewhere
def test_chat_reads_and_writes_utf8(tmp_path):
    model, tokenizer = generating.model("gpt2"), generating.tokenizer()
    rushlight.generator(model, tokenizer=tokenizer, max_length=64).save(path := tmp_path / ODD)
    words = ["chat", path, "--max-new-tokens", "2", "--json", "--system", "é"]
    printed, _ = commands(words, given=f"{ODD}\r\n".encode())
    messages = json.loads(printed.splitlines()[0])["messages"]
    assert [x["content"] for x in messages[:2]] == ["é", ODD]


@pytest.mark.windows
@pytest.mark.parametrize("name", ["NUL", "con", "CONOUT$", r"\\.\pipe\out"])
def test_a_device_is_no_file_to_write(name):
    with pytest.raises(rushlight.InputError, match="name a file"):
        scaling(1).save(name)
