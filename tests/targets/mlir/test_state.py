"""A mutated argument, such as a KV cache, is updated in place."""

import copy
import re
import subprocess

import consumers
import numpy as np
import pytest
import torch
from exporting import check_text
from static_caches import CachedLlama, on_iree
from torch.export import Dim

import rushlight

LENGTH = 97
"""The cache's length. No other size in these programs is a multiple of it."""


def index_copy(cache, positions, new):
    cache.index_copy_(2, positions, new)


def index_put(cache, positions, new):
    cache[:, :, positions] = new


def scatter(cache, positions, new):
    cache.scatter_(2, positions.view(1, 1, -1, 1).expand_as(new), new)


def slice_assignment(cache, positions, new):
    start = positions[0].item()
    torch._check(start >= 0)
    cache.narrow(2, start, new.shape[2]).copy_(new)


def each_row_at_its_own_place(cache, positions, new):
    rows = torch.arange(2)[:, None]
    cache[rows, :, positions + rows] = new.transpose(1, 2)


def layers_of_one_tensor(cache, positions, new):
    cache[1].index_copy_(1, positions, new[0])
    cache[0].index_copy_(1, positions, new[1])
    cache[0].index_add_(1, positions, new[0])


def slices_of_layers(cache, positions, new):
    slice_assignment(cache[1].unsqueeze(0), positions, new[:1])
    cache[0, :, 95:96] = new[1, :, :1]


WRITES = [
    index_copy,
    index_put,
    scatter,
    slice_assignment,
    each_row_at_its_own_place,
    layers_of_one_tensor,
    slices_of_layers,
]


def arguments(*positions):
    return (
        torch.randn(2, 3, LENGTH, 4),
        torch.tensor(positions),
        torch.randn(2, 3, len(positions), 4),
    )


def step(write):
    def function(cache, positions, new):
        write(cache, positions, new * 2)
        return cache.sum(2)

    return function


def exported(write, tokens):
    """The text, and some calls. `tokens` is a number, or the greatest of a dynamic one."""
    if isinstance(tokens, int):
        shapes, calls = None, [arguments(*range(5, 5 + tokens))]
    else:
        shapes = [None, {0: tokens}, {2: tokens}]
        calls = [arguments(5, 6, 7), arguments(*range(20, 90)), arguments(60, 0, 9, 31)]
    program = rushlight.export(step(write), copy.deepcopy(calls[0]), dynamic_shapes=shapes)
    return program.to_mlir("linalg", donate=True), calls


def bufferised(text, *options):
    if not (tool := consumers.MLIR_TOOLS / "mlir-opt").exists():
        pytest.skip("MLIR's tools are not installed")
    options += "bufferize-function-boundaries", "allow-return-allocs-from-loops"
    command = [tool, f"--one-shot-bufferize={' '.join(options)}"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def check(text, write, calls, run=None):
    check_text(text, "linalg", step(write), *calls, run=run, mutated=[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tokens", [1, 3, Dim.DYNAMIC])
@pytest.mark.parametrize("write", WRITES)
def test_only_insertions_make_a_tensor_as_long_as_the_cache(write, tokens):
    text, _ = exported(write, tokens)
    makers = re.findall(rf"= (\S+) .*tensor<[\dx]*{LENGTH}x[\dx]*f32>(?: loc.*)?\n", text)
    assert {*makers} == {"tensor.insert_slice"}


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 3, Dim.DYNAMIC])
@pytest.mark.parametrize("write", WRITES)
def test_bufferisation_neither_copies_nor_allocates_the_cache(write, tokens):
    text, calls = exported(write, tokens)
    check(text, write, calls)
    assert not re.findall(rf"memref\.(?:alloc|copy).*memref<[\dx]*{LENGTH}x.*", bufferised(text))
    check(text, write, calls, consumers.mlir_llvm(text))


@pytest.mark.parametrize("tokens", [1, pytest.param(Dim.DYNAMIC, marks=pytest.mark.slow)])
def test_iree_writes_a_donated_cache_where_it_lies(tokens):
    import iree.compiler
    import iree.runtime as rt

    text, calls = exported(index_put, tokens)
    flags = ["--iree-llvmcpu-target-cpu=host"]
    binary = iree.compiler.compile_str(text, target_backends=["llvm-cpu"], extra_args=flags)
    config = rt.Config("local-sync")
    main = rt.load_vm_module(rt.VmModule.copy_buffer(config.vm_instance, binary), config).main
    cache = calls[0][0]
    on_device = rt.asdevicearray(config.device, cache.numpy())
    for _, positions, new in calls:
        sums, _ = main(on_device, positions.numpy(), new.numpy())
        expected = step(index_put)(cache, positions, new)
        np.testing.assert_allclose(sums.to_host(), expected, atol=1e-4)
    np.testing.assert_array_equal(on_device.to_host(), cache)


@pytest.mark.parametrize("dialect", ["stablehlo", "tosa"])
@pytest.mark.parametrize("write", [scatter, layers_of_one_tensor])
def test_a_restated_scatter_writes_what_eager_does(write, dialect):
    args = arguments(8, 2, 96)
    text = rushlight.export(step(write), copy.deepcopy(args)).to_mlir(dialect)
    check_text(text, dialect, step(write), args, mutated=[0], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_no_positions_and_repeated_ones():
    def function(cache, positions, new):
        cache[:, :, positions] = new

    tokens, length = Dim("tokens", min=0), Dim("length")
    shapes = [{2: length}, {0: tokens}, {2: tokens}]
    program = rushlight.export(function, arguments(1, 2), dynamic_shapes=shapes)
    nothing = torch.randn(2, 3, 5, 4), torch.zeros(0, dtype=torch.int64), torch.randn(2, 3, 0, 4)
    calls = arguments(4, -1, 4, 7, 4), arguments(3), nothing
    check_text(program.to_mlir("linalg"), "linalg", function, *calls, mutated=[0])


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[1, 1, 1], [5, 12, 2]])
def test_a_llama_fills_its_static_cache_in_place(counts):
    model, start = CachedLlama(LENGTH, hidden=32).eval(), torch.tensor(0)
    prompts = [torch.randint(128, (1, count)) for count in counts]
    shapes = [{1: Dim.DYNAMIC}, None] if counts[0] > 1 else None
    program = rushlight.export(copy.deepcopy(model), (prompts[0], start), dynamic_shapes=shapes)
    run, held = on_iree(text := program.to_mlir("linalg", donate=True), model.state())
    for ids in prompts:
        np.testing.assert_allclose(run(ids, start), model(ids, start).detach(), atol=1e-4)
        start = start + ids.shape[1]
    for ours, eagers in zip(held, model.state(), strict=True):
        np.testing.assert_allclose(ours.to_host(), eagers.detach(), atol=1e-4)
    # Each result's own argument, if it shares its buffer. The two layers' lengths are rewritten.
    analysis = bufferised(text, "test-analysis-only")
    assert "__equivalent_func_args__ = [-1, 2, 3, -1, 5, 6, -1]" in analysis
