"""Files that pass between Linux and Windows. `make test-windows` runs this on Linux, and it runs
itself as a script under Wine."""

import re
import struct
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

import numpy as np
import pytest
import torch
from harness import assert_same
from saved.programs import PROGRAMS, Panels, save_all
from saved.test_formats import check_answers
from systems import CI, MINGW

import rushlight

pytestmark = pytest.mark.wine
SUFFIXES = ".h", ".mlir"
MAIN = """#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include "model.h"
static float x[300 * 24], y[300 * 40];
int main(void) {
  _setmode(0, _O_BINARY);
  _setmode(1, _O_BINARY);
  if (!fread(x, sizeof x, 1, stdin) || model_run(x, y, NULL, 0, 2)) return 1;
  return !fwrite(y, sizeof y, 1, stdout);
}
"""


class Layer(Panels):
    def forward(self, x):
        return (x @ self.right.T).softmax(1)


def write(folder):
    (folder / "text").mkdir(parents=True)
    save_all(folder)
    program = rushlight.export(model := Layer(), model.arguments(300))
    program.save_object(folder / "model.o")
    program.save_object(folder / "text" / "arm.o", "neoverse-n1")
    for dialect in "linalg", "stablehlo", "tosa":
        program.save_mlir(folder / "text" / f"{dialect}.mlir", dialect)


def check(folder):
    for name in PROGRAMS:
        check_answers(rushlight.load(folder / f"{name}.rush"), name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write((folder := tmp_path_factory.mktemp("é 交換")) / "linux")
    command = [CI / "windows-python", __file__, f"Z:{folder}"]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=600)
    return folder


def test_each_system_loads_what_the_other_saved(folder):
    assert (folder / "checked").exists()
    check(folder / "windows")


def test_text_has_the_same_bytes_but_for_the_path_of_the_models_source(folder):
    def text(path):
        return re.sub(rb'"[^"]*test_wine\.py"', b"", path.read_bytes())

    linux, windows = (
        {x.name: text(x) for x in (folder / system).glob("text/*") if x.suffix in SUFFIXES}
        for system in ("linux", "windows")
    )
    assert len(linux) == 4 and linux == windows


def test_windows_own_object_file_is_coff_with_unwind_tables(folder):
    code = (folder / "windows" / "model.o").read_bytes()
    processor, count = struct.unpack_from("<HH", code)
    sections = {code[20 + 40 * k :][:8].rstrip(b"\0") for k in range(count)}
    assert processor == 0x8664 and {b".text", b".pdata", b".xdata"} <= sections
    (folder / "windows" / "main.c").write_text(MAIN)
    subprocess.run([MINGW, "main.c", "model.o"], cwd=folder / "windows", check=True)
    (x,) = (model := Layer()).arguments(300)
    command = [CI / "wine", folder / "windows" / "a.exe"]
    printed = subprocess.check_output(command, input=x.numpy().tobytes(), timeout=60)
    assert_same(torch.tensor(np.frombuffer(printed, np.float32)).view(300, 40), model(x))


if __name__ == "__main__":
    check(Path(sys.argv[1], "linux"))
    Path(sys.argv[1], "checked").touch()
    write(Path(sys.argv[1], "windows"))
