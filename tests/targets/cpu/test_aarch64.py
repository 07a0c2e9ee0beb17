"""Each generation of Arm's processors, on an Arm processor that has its instructions.

`make test-arm` runs these under qemu, whose processor has them all.
"""

import functools
import platform
import re
from dataclasses import replace

import pytest
from graphs import RandomGemm, RandomGraph, WithFrozenInputs
from quantised_graphs import RandomQuantised, check_bfloat16_products, check_extreme_operands

from rushlight.ir import DType
from rushlight.support.platform import system
from rushlight.targets.cpu import machine
from rushlight.targets.cpu.gemm.microkernels import dot_product_for

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("aarch64", "arm64"), reason="the code is for Arm"
)


def compile_for(cpu, monkeypatch):
    host, other = machine.host(), machine.named(cpu)
    if lacking := [x for x in other.features.split(",") if not host.has(x[1:])]:
        pytest.skip(f"this processor lacks {' '.join(lacking)}")
    monkeypatch.setattr(machine, "host", lambda: replace(other, triple=host.triple))


def test_the_microkernels_follow_what_the_system_reports():
    features = set(system.arm_features())
    of_bytes, of_halves = (dot_product_for(machine.host(), x).name for x in (DType.i8, DType.bf16))
    assert (of_bytes == "smmla") == ("i8mm" in features)
    assert (of_bytes == "sdot") == ("dotprod" in features and "i8mm" not in features)
    assert (of_halves == "bfdot") == ({"bf16", "sve"} <= features)


def test_random_graphs_and_products_with_neon_alone(monkeypatch, loop_programs):
    compile_for("cortex-a72", monkeypatch)
    for seed in range(40):
        RandomGraph(seed).check(2)
    for seed in range(12):
        RandomGemm(seed).check(2)
        RandomGemm(seed + 100).check(2, functools.partial(WithFrozenInputs, frozen=[1]))
    assert len(loop_programs) >= 64


@pytest.mark.parametrize(
    ("cpu", "microkernels"),
    [("cortex-a72", ()), ("neoverse-n1", ("sdot",)), ("neoverse-v1", ("smmla", "bfdot"))],
    ids=["widening", "sdot", "smmla-bfdot"],
)
def test_quantised_products(cpu, microkernels, monkeypatch, loop_programs, request):
    compile_for(cpu, monkeypatch)
    check_extreme_operands()
    check_bfloat16_products()
    for seed in range(request.config.getoption("graphs") // 2):
        RandomQuantised(seed).check_somehow()
    used = re.findall(r"; by (\w+)", "\n".join(map(str, loop_programs)))
    assert set(used) == {"widening_pairs", *microkernels}
