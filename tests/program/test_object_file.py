"""C programs that call compiled models.

Those for Arm need Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
"""

import subprocess
from typing import NamedTuple

import numpy as np
import pytest
import torch
from harness import assert_same
from systems import CI, MINGW
from torch._higher_order_ops import while_loop
from torch.export import Dim

import rushlight

FLAGS = "-std=c99 -Wall -Wextra -pedantic -Werror"
LINK = "main.o model.o -Wl,--fatal-warnings -o main.exe"
LLD_LINK = "main.o model.o -lldmingw -WX -alternatename:__image_base__=__ImageBase -out:main.exe"
QEMU = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
MINGW_LIBRARIES = "crt2.o libmingw32.a libgcc.a libmingwex.a libmsvcrt.a libkernel32.a"
PRELUDE = """#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#define BINARY(stream) _setmode(stream, _O_BINARY)
#else
#define BINARY(stream)
#endif
"""


class Tools(NamedTuple):
    cpu: str | None
    compiler: str
    runner: tuple = ()
    linker: str | None = None

    def link(self):
        if self.linker is None:
            libraries = [] if self.compiler == MINGW else ["-lm", "-lpthread"]
            return [self.compiler, *LINK.split(), *libraries]
        asked = ([self.compiler, f"-print-file-name={x}"] for x in MINGW_LIBRARIES.split())
        libraries = (subprocess.check_output(x, text=True).strip() for x in asked)
        return [self.linker, *LLD_LINK.split(), *libraries]


HOST = Tools(None, "cc")
COFF = Tools("x86-64-v3-windows", MINGW, (CI / "wine",))
TOOLS = [
    pytest.param(HOST, id="host", marks=pytest.mark.posix),
    pytest.param(COFF, id="mingw", marks=pytest.mark.wine),
    pytest.param(COFF._replace(linker="lld-link"), id="lld-link", marks=pytest.mark.wine),
]
ARM = pytest.param(
    Tools("cortex-a72", "aarch64-linux-gnu-gcc", QEMU),
    id="arm",
    marks=[pytest.mark.slow, pytest.mark.linux],
)
with_each_toolchain = pytest.mark.parametrize("tools", TOOLS)


def output_of(program, main, folder, tools=HOST, given=b""):
    program.save_object(folder / "model.o", tools.cpu)
    (folder / "main.c").write_text(f"{PRELUDE}int main(void) {{BINARY(0); BINARY(1); {main}}}")
    for command in [tools.compiler, *FLAGS.split(), "-c", "main.c"], tools.link():
        subprocess.run(command, cwd=folder, check=True)
    return subprocess.check_output([*tools.runner, folder / "main.exe"], input=given, timeout=300)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(16, 32, 3, padding=1)
        self.layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, x):
        return {
            "tokens": self.layer(self.convolution(x).flatten(2).mT).half().float().tanh() * 0.01
        }


@pytest.mark.parametrize("tools", [*TOOLS, ARM])
def test_a_network_at_two_sizes(tools, tmp_path):
    model, inputs = Network().eval(), [torch.randn(n, 16, 12, 12) for n in (2, 7)]
    program = rushlight.export(model, (inputs[0],), dynamic_shapes=[{0: Dim("batch", max=9)}])
    main = """
      static float x[7 * 16 * 144], y[7 * 144 * 32];
      model_sizes sizes;
      model_shapes shapes;
      for (sizes.n_batch = 2; sizes.n_batch <= 7; sizes.n_batch += 5) {
        int64_t bytes = model_workspace_bytes(&sizes, 2);
        char *workspace = sizes.n_batch == 2 ? NULL : (char *)malloc(bytes + 1) + 1;
        assert(fread(x, 4 * 16 * 144, sizes.n_batch, stdin));
        assert(!model_run(&sizes, x, y, workspace, bytes, 2));
        assert(!workspace || strstr(model_run(&sizes, x, y, workspace, bytes - 1, 2), "too small"));
        model_output_shapes(&sizes, &shapes);
        fwrite(y, 4 * shapes.out_tokens[2], shapes.out_tokens[0] * shapes.out_tokens[1], stdout);
      }
      assert(model_workspace_bytes(&sizes, 1) == -1);
      assert(strstr(model_run(&sizes, x, y, NULL, 0, 1), "batch <= 9"));
    """
    x = torch.cat(inputs)
    printed = output_of(program, main, tmp_path, tools, x.numpy().tobytes())
    found = torch.tensor(np.frombuffer(printed, np.float32)).view(9, 144, 32)
    assert_same(found, model(x)["tokens"].detach())


@with_each_toolchain
def test_state_writes_errors_and_names_that_stay_text(tools, tmp_path):
    name = '"*/ é <x> ??/'

    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer(name, torch.tensor([10, 20, 30]))

        def forward(self, given):
            given["int"].add_(1)
            return getattr(self, name).add_(2)[given[name]]

    program = rushlight.export(Counter(), ({name: torch.tensor([0]), "int": torch.ones(1).int()},))
    main = """
      int64_t state[MODEL_STATE_BYTES / 8], index = 1, found;
      int32_t count = 0;
      for (int k = 0; k < 3; k++) {
        if (k != 1) model_reset(state);
        assert(!model_run(&index, &count, &found, state, NULL, 0, 1));
        printf("%d %d, ", (int)found, count);
      }
      index = 3;
      puts(model_run(&index, &count, &found, state, NULL, 0, 1));
    """
    assert output_of(program, main, tmp_path, tools).startswith(
        b"22 1, 24 2, 22 3, index is out of"
    )


def test_what_needs_python_is_refused_by_name(tmp_path):
    program = rushlight.export(lambda x: (x.matrix_exp(), x.nonzero()), (torch.eye(2),))
    with pytest.raises(rushlight.UnsupportedError, match=r"(?s)matrix_exp.*comes from data"):
        program.save_object(tmp_path / "a.o")
    with pytest.raises(rushlight.InputError, match="unknown cpu 'z80'"):
        rushlight.export(torch.exp, (torch.eye(2),)).save_object(tmp_path / "a.o", "z80")
    assert not [*tmp_path.iterdir()]


@with_each_toolchain
def test_integer_arguments_are_named_among_the_sizes(tools, tmp_path):
    shapes = None, Dim.DYNAMIC, Dim.DYNAMIC
    program = rushlight.export(
        lambda x, low, high: x * low + high, (torch.ones(1), 3, 4), dynamic_shapes=shapes
    )
    main = """
      model_sizes sizes = {.n_high = 7, .n_low = 5};
      float x = 2, y;
      assert(!model_run(&sizes, &x, &y, NULL, 0, 1));
      printf("%g", y);
    """
    assert output_of(program, main, tmp_path, tools) == b"17"


@with_each_toolchain
def test_loops_and_branches_are_native_code(tools, tmp_path):
    def collatz(start):
        def step(n, count):
            return torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), count + 1

        return while_loop(lambda n, _: n > 1, step, (start.clone(), torch.tensor(0)))[1]

    main = """
      int64_t start = 27, count;
      assert(!model_run(&start, &count, NULL, 0, 1));
      printf("%d", (int)count);
    """
    assert output_of(rushlight.export(collatz, (torch.tensor(6),)), main, tmp_path, tools) == b"111"


def test_only_rushlights_own_header_is_replaced(tmp_path):
    program, header = rushlight.export(torch.exp, (torch.eye(2),)), tmp_path / "a.h"
    program.save_object(tmp_path / "a.o")
    generated = header.read_bytes()
    for mine in (b"", b"int \xff;\n", generated + b"int mine(void);\n"):
        header.write_bytes(mine)
        with pytest.raises(rushlight.InputError, match="which Rushlight did not write"):
            program.save_object(tmp_path / "a.o")
        assert header.read_bytes() == mine
    header.write_bytes(generated.replace(b"\n", b"\r\n"))
    program.save_object(tmp_path / "a.o")
    assert header.read_bytes() == generated
    with pytest.raises(rushlight.InputError, match="another name"):
        program.save_object(tmp_path / "b.H")
