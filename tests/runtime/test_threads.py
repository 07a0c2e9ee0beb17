"""Generated code shares whichever OpenMP runtime PyTorch is using. This needs Debian's libomp5."""

import os
import subprocess
import sys

import pytest

CODE = """
import os, torch, rushlight
from rushlight.runtime import threads
torch.set_num_threads(3)
x = torch.randn(512, 512)
run, expected = rushlight.export(lambda x: (x @ x / 99).tanh(), (x,)).compile(), (x @ x / 99).tanh()
before = len(os.listdir("/proc/self/task"))
for _ in range(20):
    torch.testing.assert_close(run(x), expected)
print(os.path.basename(threads.runtime_file()), len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("preloaded", "used"), [("", "libgomp"), ("libomp.so.5", "libomp")])
def test_no_second_pool_is_started(preloaded, used):
    environment = {**os.environ, "LD_PRELOAD": preloaded}
    name, started = subprocess.check_output(
        [sys.executable, "-c", CODE], env=environment, text=True
    ).split()
    assert name.startswith(used) and started == "0"
