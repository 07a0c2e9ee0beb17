"""Generated code shares whichever OpenMP runtime PyTorch is using. This needs Debian's libomp5."""

import os
import subprocess
import sys

import pytest

CODE = """
import os, psutil, torch, rushlight
from rushlight.runtime import threads
torch.set_num_threads(3)
x = torch.randn(512, 512)
run, expected = rushlight.export(lambda x: (x @ x / 99).tanh(), (x,)).compile(), (x @ x / 99).tanh()
before = psutil.Process().num_threads()
for _ in range(20):
    torch.testing.assert_close(run(x), expected)
print(os.path.basename(threads.runtime_file()), psutil.Process().num_threads() - before)
"""


@pytest.mark.parametrize(
    ("preloaded", "used"),
    [
        pytest.param("", "libgomp", marks=[pytest.mark.linux, pytest.mark.slow]),
        pytest.param("libomp.so.5", "libomp", marks=[pytest.mark.linux, pytest.mark.slow]),
        pytest.param("", "libiomp5md", marks=pytest.mark.windows),
    ],
)
def test_no_second_pool_is_started(preloaded, used):
    environment = {**os.environ, "LD_PRELOAD": preloaded}
    name, started = subprocess.check_output(
        [sys.executable, "-c", CODE], env=environment, text=True
    ).split()
    assert name.startswith(used) and started == "0"
