import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from exporting import export_dynamic
from harness import assert_same
from saved.programs import RELU as VERSION_1
from systems import child_environment
from torch.utils._pytree import tree_map_only

import rushlight
from rushlight.program import loading
from rushlight.runtime import container
from rushlight.targets.cpu import machine


def as_tensors(tree):
    return tree_map_only(np.ndarray, torch.tensor, tree)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = (
            torch.nn.Conv2d(32, 64, 3, padding=1),
            torch.nn.Linear(64, 50),
        )
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, extra):
        self.calls += 1
        scores = self.linear(self.convolution(x).mean((2, 3))) * extra["scale"]
        return {"scores": scores, "rest": (scores[:, ::2], x.shape[0], self.calls * 1, None)}


def arguments(batch):
    return torch.randn(batch, 32, 12, 12), {"scale": torch.randn(batch, 1)}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    model, path = Network().requires_grad_(False), tmp_path_factory.mktemp("saved") / "a.rush"
    batch = {0: torch.export.Dim("batch")}
    rushlight.export(model, arguments(3), dynamic_shapes=(batch, {"scale": batch})).compile().save(
        path
    )
    return model, path


@pytest.mark.parametrize("shape", [None, (16, 32)], ids=["the same processor", "another"])
def test_it_runs_as_the_model_does(network, shape, monkeypatch, loop_programs, tmp_path):
    model, path = network
    if shape:
        other = replace(machine.host(), vector_bytes=shape[0], registers=shape[1])
        monkeypatch.setattr(machine, "host", lambda: other)
    rushlight.load(path).save(tmp_path / "again.rush")
    compilations, run = len(loop_programs), rushlight.load(tmp_path / "again.rush")
    assert len(loop_programs) == compilations == (2 if shape else 0)
    model.calls.zero_()
    for batch in (2, 5):
        args = arguments(batch)
        results = run(
            *(tree_map_only(torch.Tensor, torch.Tensor.numpy, args) if batch == 2 else args)
        )
        assert_same(as_tensors(results), model(*args))
        assert np.shares_memory(results["scores"], results["rest"][0])


def test_it_needs_no_pytorch_and_has_threads_of_its_own(network):
    script = """if True:
        import json, psutil, sys
        sys.modules["torch"] = None
        import numpy as np, rushlight
        run = rushlight.load(sys.argv[1])
        results = run(np.ones((40, 32, 12, 12), "f4"), extra={"scale": np.ones((40, 1), "f4")})
        from rushlight.runtime import threads
        assert threads.runtime_file() is None and psutil.Process().num_threads() >= 3
        print(json.dumps(results["scores"].tolist()))
    """
    model, path = network
    printed = subprocess.check_output(
        [sys.executable, "-c", script, path],
        env=child_environment(OMP_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1", LD_PRELOAD=""),
    )
    expected = model(torch.ones(40, 32, 12, 12), {"scale": torch.ones(40, 1)})["scores"]
    assert_same(torch.tensor(json.loads(printed)), expected)


def test_control_flow_writes_and_complex_numbers(tmp_path):
    def function(x):
        x.mul_(2)
        return x[x > 0], torch.complex(x, x.cos()), x.T

    export_dynamic(function, (torch.randn(3, 4),)).compile().save(tmp_path / "a")
    run = rushlight.load(tmp_path / "a")
    for x in (torch.randn(2, 5), torch.randn(6, 3)):
        array = x.numpy().copy()
        assert_same(as_tensors((run(array), array)), (function(x), x))


def test_a_version_1_file_opens():
    """It is `lambda x: (x @ w).relu()` with `w = torch.arange(512.0).view(32, 16) % 7 - 3`."""
    x = np.arange(96, dtype=np.float32).reshape(3, 32) % 5
    expected = np.maximum(x @ (np.arange(512).reshape(32, 16) % 7 - 3), 0)
    np.testing.assert_array_equal(rushlight.load(VERSION_1)(x), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:5], "it is cut short"),
        (lambda data: data[:-1], "it is cut short"),
        (lambda data: b"PK" + data, "it is no saved executable"),
        (lambda data: data[:40] + b"?" + data[41:], "it is damaged"),
        (lambda data: data[:-9] + b"?" + data[-8:], "it is damaged"),
        (lambda data: data[:8] + b"\x09" + data[9:], "it has format version 9"),
    ],
)
def test_a_bad_file_gets_one_clear_line(change, message, tmp_path):
    (tmp_path / "bad").write_bytes(change(VERSION_1.read_bytes()))
    with pytest.raises(rushlight.FormatError, match=f"^cannot load .*bad: {message}.*$"):
        rushlight.load(tmp_path / "bad")


@pytest.mark.parametrize("path", [VERSION_1, VERSION_1.parents[1] / "format-2/panels.rush"])
def test_a_mangled_header_is_read_or_refused(path, tmp_path, monkeypatch):
    (version, header, blocks), numbers, read = container.read(path), random.Random(0), 0
    for _ in range(150):
        holder = mangled = json.loads(json.dumps(header))
        while True:
            key = numbers.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (
                isinstance(holder[key], dict | list) and holder[key] and numbers.random() < 0.8
            ):
                break
            holder = holder[key]
        holder[key] = numbers.choice([None, -1, 10**30, "x", "1 // 0", [], {}, [[]]])
        with monkeypatch.context() as patch:
            patch.setattr(container, "VERSION", version)
            container.write(tmp_path / "a", mangled, blocks)
        with contextlib.suppress(rushlight.FormatError):
            loading.read(tmp_path / "a")
            read += 1
    assert 0 < read < 150


def test_bad_arguments(network):
    run, x, scale = (
        rushlight.load(network[1]),
        np.ones((2, 32, 12, 12), "f4"),
        np.ones((2, 1), "f4"),
    )
    for args, message in [
        ((x,), "extra is missing"),
        ((x, [scale]), "extra must be a dict with the keys"),
        ((x.astype("f8"), {"scale": scale}), "x has the dtype f64"),
        ((x.astype(">f4"), {"scale": scale}), "which Rushlight does not take"),
        ((x[0], {"scale": scale}), "must have rank 4"),
        ((x, {"scale": scale[:1]}), "is 1, but must be 2"),
    ]:
        with pytest.raises(rushlight.InputError, match=message):
            run(*args)
    with pytest.raises(rushlight.InputError, match="No such file"):
        rushlight.load("missing.rush")


@pytest.mark.posix
def test_a_save_that_fails_leaves_the_old_file(network, tmp_path):
    import resource

    (path := tmp_path / "a").write_bytes(b"old")
    run, limit = rushlight.load(network[1]), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limit[1]))
    try:
        with pytest.raises(rushlight.InputError, match="cannot write"):
            run.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    program = rushlight.export(lambda x: x.matrix_exp(), (torch.eye(2),))
    with pytest.raises(rushlight.UnsupportedError, match="matrix_exp"):
        program.compile(fallback="allow").save(path)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == b"old"


def test_other_libraries_tensors_numbers_and_named_tuples(tmp_path):
    Pair = collections.namedtuple("Pair", "low high")

    def function(pair, scale, count):
        return Pair(pair.low.float() * scale, pair.high + count)

    z = torch.tensor([1 + 2j, 3 - 4j])
    pair = Pair(torch.tensor([1.0, 2.0]).bfloat16(), z.conj().imag)
    example = Pair(pair.low, torch.ones(2)), torch.tensor(1.0), 3
    rushlight.export(function, example).compile().save(tmp_path / "a")
    found = rushlight.load(tmp_path / "a")(pair, np.float32(0.5), np.int64(3))
    assert {key: x.tolist() for key, x in found.items()} == {"low": [0.5, 1], "high": [1, 7]}


@pytest.mark.posix
def test_a_save_keeps_permissions_and_links_and_replaces_only_files(tmp_path):
    run, path, link = rushlight.load(VERSION_1), tmp_path / "a", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    run.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and rushlight.load(path)
    os.mkfifo(tmp_path / "pipe")
    for other, why in (".", "a folder"), (tmp_path / "pipe", "no ordinary file"):
        with pytest.raises(rushlight.InputError, match=why):
            run.save(other)
