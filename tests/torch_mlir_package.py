"""The real torch-mlir package, as a consumer of the torch dialect. `make test-long` installs it."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from consumers import ConsumerError, iree

HOME = Path(os.environ.get("TORCH_MLIR", Path(sys.prefix) / "torch-mlir"))
TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"


def optimised(text, pipeline, *flags):
    """The text after some passes, which run in a process of their own since they may abort."""
    tool = HOME / "torch_mlir" / "_mlir_libs" / "torch-mlir-opt"
    command = [tool, f"--pass-pipeline=builtin.module({pipeline})", *flags]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise ConsumerError("\n".join(line[:400] for line in done.stderr.splitlines()[:9]))
    return done.stdout


def through_linalg(text):
    """Lowers the text by torch-mlir's back-end pipeline alone, and runs the result on IREE."""
    return iree(optimised(text, TO_LINALG, "--mlir-print-op-generic"), "tm_tensor")


@contextlib.contextmanager
def importable():
    """Other tests are to find no torch-mlir afterwards, but its libraries can load only once."""
    sys.path.append(str(HOME))
    sys.modules.update(_loaded)
    try:
        yield
    finally:
        sys.path.remove(str(HOME))
        names = [name for name in sys.modules if name.partition(".")[0] == "torch_mlir"]
        _loaded.update({name: sys.modules.pop(name) for name in names})


_loaded = {}
