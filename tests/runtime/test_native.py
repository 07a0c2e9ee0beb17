import mmap
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from graphs import compile_for_cpu, graph_of, row_major, run, tensor
from harness import Compiled, assert_same
from systems import thread_ids

import rushlight
from rushlight import ops
from rushlight.ir.graph import apply
from rushlight.ir.primitives import Scan
from rushlight.ir.sizes import Symbol
from rushlight.runtime import threads
from rushlight.support.platform import linking
from rushlight.targets.cpu import machine
from rushlight.targets.cpu.machine import named

N = Symbol("n", 1, hint=300)


@pytest.fixture(scope="module")
def cube():
    """A matrix times itself twice, which needs the arena, scratch memory and every thread."""
    x = tensor(N, N)
    program = compile_for_cpu(graph_of([x], [ops.matmul(ops.matmul(x, x), x)]))

    def agrees(n, thread_count=2):
        x = np.random.default_rng(n).integers(-2, 3, (n, n)).astype(np.float32)
        result = np.empty_like(x)
        program.run([n], [x.ctypes.data, result.ctypes.data], thread_count)
        return np.array_equal(result, x @ x @ x)

    return agrees


def test_the_threads_are_pytorchs_own():
    assert torch.backends.openmp.is_available()
    assert threads.runtime_file() is not None


@pytest.mark.parametrize("thread_count", [1, 2, 3, 7])
def test_any_number_of_threads(cube, thread_count):
    assert all(cube(n, thread_count) for n in (1, 70, 301))


def test_calls_from_many_threads_at_once(cube):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(cube, [5, 90, 33, 150] * 6))


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(cube):
    assert cube(200)

    def child():
        assert threads.runtime_file() is None and cube(200)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_an_arena_that_cannot_be_had_raises(cube):
    x = tensor(N)
    wide = ops.broadcast(ops.unsqueeze(x, 1), [N, 1 << 50])
    program = compile_for_cpu(graph_of([x], [ops.reduce(apply(Scan("add", 1), wide), "add", [1])]))
    memory = np.zeros(8, np.float32)
    with pytest.raises(MemoryError):
        program.run([4], [memory.ctypes.data, memory[4:].ctypes.data], 1)
    assert cube(20)


@pytest.mark.posix
def test_code_links_when_the_address_space_is_in_fragments():
    x, reserved = tensor(40), []
    graph = graph_of([x], [ops.exp(x)])
    for _ in range(40):
        hole = mmap.mmap(-1, mmap.PAGESIZE)
        reserved.append(mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE, prot=0))
        hole.close()
        reserved.append(compile_for_cpu(graph))
    (ones,) = run(reserved[-1], graph, row_major(graph), {}, [np.zeros(40, np.float32)])
    assert ones.tolist() == [1] * 40


def test_no_memory_for_the_code_is_a_memory_error_and_passes(monkeypatch):
    def refusing(*_):
        raise RuntimeError("Failed to materialize symbols")

    x, compiled = torch.randn(5), Compiled(lambda x: x.exp() + 1)
    with monkeypatch.context() as patch:
        patch.setattr(llvm.JITLibraryBuilder, "link", refusing)
        patch.setattr(linking, "_LINKERS_OWN_BYTES", 1 << 60)
        for call in (lambda: compiled(x), rushlight.export(torch.exp, (x,)).compile):
            with pytest.raises(MemoryError):
                call()
    for x in (torch.randn(5), torch.randn(8)):
        assert_same(compiled(x), x.exp() + 1)


@pytest.mark.skipif(not linking.TRIPLE.startswith("x86"), reason="the code is for an old x86")
def test_float16_on_a_processor_without_f16c(monkeypatch):
    monkeypatch.setattr(machine, "host", lambda: named("x86-64-v2"))
    halves = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)
    ordered = halves[halves.isfinite()].float().sort().values
    ties = torch.cat([(ordered[1:] + ordered[:-1]) / 2, torch.tensor([65520.0, 1e30, 1e-30])])
    near = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    floats = torch.cat([halves.float(), ties, -ties, *near])

    def function(h, f):
        return h.float(), f.half(), h * 3 + h

    compiled = Compiled(function)
    for args in [(halves, floats), (halves[:-7], floats[:-5])]:
        for ours, theirs in zip(compiled(*args), function(*args), strict=True):
            assert_same(ours, theirs, rtol=0, atol=0)
            assert torch.equal(ours.signbit() | ours.isnan(), theirs.signbit() | theirs.isnan())


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_without_openmp_the_threads_last_and_sleep_and_serve_several_callers(cube):
    def child():
        assert cube(200, 1)  # NumPy starts its own threads.
        others = len(thread_ids())
        assert cube(200, 3)
        tasks = thread_ids()
        for pause in (0, 0.05, 0, 0.001):
            time.sleep(pause)
            assert cube(150, 3)
        assert len(tasks) == others + 2 and tasks == thread_ids()
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(cube, [90, 150, 120] * 40))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
