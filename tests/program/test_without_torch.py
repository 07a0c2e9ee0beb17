"""A `Program`, its exports and `load` need no framework."""

import subprocess
import sys
from pathlib import Path

import torch
from exporting import check_text

SCRIPT = """if True:
    import pickle, sys
    sys.modules["torch"] = sys.modules["sympy"] = None
    import numpy as np, safetensors.numpy
    import rushlight
    from rushlight import extend
    from rushlight.ir.parse import parse_graph
    from rushlight.program.program import Program
    from rushlight.program.snapshot import Held, Snapshot

    graph = parse_graph('''size n in 1..inf hint 4
        input %0: f32[n, 32]
        input %1: f32[32, 16]
        %2: f32[n, 16] = matmul(%0, %1)
        %3: f32[n, 16] = abs(%2)
        return %3''')
    weight = np.arange(512, dtype="f4").reshape(32, 16) % 7 - 3
    program = Program(Snapshot.of_graph(graph, [Held(("weight",), weight)]))
    program.compile().save("a.rush")
    pickled = pickle.loads(pickle.dumps(program.compile("reference")))
    for run in program.compile(), pickled, rushlight.load("a.rush"):
        for x in (np.arange(n * 32, dtype="f4").reshape(n, 32) % 5 for n in (1, 9)):
            np.testing.assert_array_equal(run(x)[0], abs(x @ weight))
    assert rushlight.load(sys.argv[1])(x)[0].shape == (16,)
    assert "f32[9, 16]" in str(program.specialize(x))
    program.save_object("a.o")
    for dialect in "linalg", "stablehlo", "tosa":
        program.save_mlir(f"{dialect}.mlir", dialect)
        open(f"{dialect}.txt", "w").write(extend.to_mlir(graph, dialect))
    np.testing.assert_array_equal(safetensors.numpy.load_file("tosa.safetensors")["weight"], weight)
    try:
        program.to_mlir("torch")
    except rushlight.UnsupportedError as error:
        print(error)
"""


def test_a_graphs_text_is_compiled_saved_and_exported(tmp_path):
    format_1 = Path(__file__).parents[1] / "saved/format-1/relu.rush"
    command = [sys.executable, "-c", SCRIPT, format_1]
    assert "came from PyTorch" in subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "a_run(" in (tmp_path / "a.h").read_text("utf-8")
    for dialect in "linalg", "stablehlo":
        for suffix in "mlir", "txt":
            text, args = (
                (tmp_path / f"{dialect}.{suffix}").read_text("utf-8"),
                torch.randn(48, 32).split(16),
            )
            check_text(text, dialect, lambda x, w: (x @ w).abs(), (args[0], args[1].T.contiguous()))
