"""benchmarks/gpu_report.py, rehearsed in Triton's interpreter, with faults among its cases."""

import copy
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import gpu
import gpu_goal
import gpu_models
import gpu_tasks
import pytest
import torch

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DEV = {re.split(r"\W", x)[0] for x in PROJECT["optional-dependencies"]["dev"]}
ABSENT = DEV - {"mpmath", "triton"}  # PyTorch itself needs mpmath.

DRIVER = f"""
import ctypes, glob, os, signal, sys, time
from importlib import metadata

sys.modules.update(dict.fromkeys({sorted(ABSENT)}))
found = metadata.entry_points
metadata.entry_points = lambda **wanted: (
    metadata.EntryPoints() if wanted.get("group") == "torch_dynamo_backends" else found(**wanted)
)
sys.path.insert(0, {str(ROOT / "benchmarks")!r})
import gpu_report
from workers import Case

def poisons():
    os.environ["POISONED"] = "1"
    raise RuntimeError("a sticky error")

def follows():
    assert "POISONED" not in os.environ
    yield {{}}

def hangs():
    print(os.getpid(), file=open("pid", "w"), flush=True)
    yield {{"Figure": "kept"}}
    time.sleep(600)

def signals_the_runner(number):
    print(os.getpid(), file=open("pid", "w"), flush=True)
    time.sleep(0.5)  # The runner reports that this case has started.
    os.kill(os.getppid(), number)
    time.sleep(600)

FAULTS = {{
    "test/poisons": Case(poisons, 60),
    "test/follows": Case(follows, 60),
    "test/crashes": Case(lambda: ctypes.string_at(0), 60),
    "test/hangs": Case(hangs, 1),
}}

def only(fault):
    cases = {{"machine": lambda: [{{"GPU": "none"}}]}}
    cases |= {{"test/first": follows, "test/fault": fault, "test/last": follows}}
    gpu_report.load_cases = lambda device: {{name: Case(x, 60) for name, x in cases.items()}}
"""


@pytest.fixture
def start(tmp_path):
    """Starts the script after some set-up code, with no dev package and no entry point."""
    started = []

    def start(setup, *args):
        command = [sys.executable, "-c", f"{DRIVER}\n{setup}\ngpu_report.main()", *args]
        started.append(
            subprocess.Popen(
                [*command, "--output", "report.md"],
                cwd=tmp_path,
                env=os.environ | {"TMPDIR": str(tmp_path)},
                stdout=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.terminate()


def outcomes(folder):
    return dict(re.findall(r"^\| (\w+/\S+) \| ([a-z ]+) \|", report(folder), re.MULTILINE))


def report(folder):
    return (folder / "report.md").read_text("utf-8")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text("utf-8").split()[2] == "Z"
    except OSError:
        return True


def test_it_goes_on_after_a_failure_a_crash_and_a_hang(start, tmp_path):
    setup = """
real = gpu_report.load_cases
def load_cases(device):
    cases = real(device)
    import gpu
    gpu.COMPILERS["Inductor"] = "no such back end"  # A peer that fails must leave our own figures.
    return FAULTS | cases
gpu_report.load_cases = load_cases
"""
    words = ["poisons", "follows", "crashes", "hangs", "bad_index", "random_program_00", "swiglu"]
    assert start(setup, "--interpret", *words).wait() == 1
    assert outcomes(tmp_path) == {
        "test/poisons": "failed",
        "test/follows": "passed",
        "test/crashes": "crashed",
        "test/hangs": "timed out",
        "test/the_callers_stream_and_a_bad_index": "passed",
        "test/random_program_00": "passed",
        "benchmark/swiglu-rms-norm-8192x4096": "failed",
    }
    text = report(tmp_path)
    for wanted in ("RuntimeError: a sticky error", "Segmentation fault", "in hangs", "| kept |"):
        assert wanted in text
    assert "Rushlight, × Eager" in text and f"torch: {torch.__version__.split('+')[0]}" in text


def test_tests_run_side_by_side_and_the_benchmark_alone(start, tmp_path):
    setup = """
def runs(name, company):
    open(f"{name}.running", "w").close()
    while company and not os.path.exists(f"{company}.running"):
        time.sleep(0.01)
    time.sleep(0.5)
    assert company or glob.glob("*.running") == [f"{name}.running"]
    os.rename(f"{name}.running", f"{name}.done")
    yield {}

os.sched_getaffinity = lambda _: range(4)
gpu_report.load_cases = lambda device: {
    "machine": Case(lambda: [{"Free memory, GiB": 80}], 10),
    "test/a": Case(lambda: runs("a", "b"), 10),
    "test/b": Case(lambda: runs("b", "a"), 10),
    "benchmark/c": Case(lambda: runs("c", None), 10),
    "benchmark/d": Case(lambda: runs("d", None), 10),
}
"""
    assert start(setup).wait() == 0
    assert list(outcomes(tmp_path).values()) == ["passed"] * 4


@pytest.mark.slow
def test_the_models_with_inductor(start, tmp_path):
    words = ["benchmark/", "backward", "products"]
    assert start("", "--interpret", "--seconds", "1500", *words).wait() == 0
    assert {f"benchmark/{name}" for name in gpu_tasks.TASKS} < set(outcomes(tmp_path))
    assert "Rushlight, × Inductor" in report(tmp_path)


@pytest.mark.slow
def test_training_decoding_and_a_fallback_with_a_stand_in_for_inductor(start, tmp_path):
    setup = """
real = gpu_report.load_cases
def load_cases(device):
    import gpu, gpu_tasks, timeit, timing, torch, warnings, workloads
    from rushlight.errors import FallbackWarning

    def peer(module, inputs, mode="default"):
        folders = [os.environ[x + "_CACHE_DIR"] for x in ("TRITON", "TORCHINDUCTOR")]
        print(mode, *folders, file=open("compiles", "a"), flush=True)
        return module.forward

    def falls_back(tiny):
        warnings.warn("PyTorch runs it", FallbackWarning)
        return gpu_tasks.inference(workloads.Workload(torch.sin, (torch.ones(2),)))

    gpu.COMPILERS["Inductor"], gpu_tasks.TASKS["falls-back"] = peer, falls_back
    timing.block_seconds = lambda call, _: timeit.timeit(call, number=1)  # It keeps the test short.
    return real(device)
gpu_report.load_cases = load_cases
"""
    assert start(setup, "--interpret", "train-8x256", "reduce-overhead", "falls-back").wait() == 1
    assert outcomes(tmp_path) == {
        "benchmark/train-8x256": "passed",
        "benchmark/decode-16-tokens-reduce-overhead": "passed",
        "benchmark/falls-back": "failed",
    }
    text, ending = report(tmp_path).split("## Beside Inductor")
    assert "Inductor: peak, GiB" in text and "FallbackWarning: PyTorch runs it" in text
    assert "Workloads measured: 2 of 3" in ending and "##" not in ending
    modes, *folders = zip(
        *map(str.split, (tmp_path / "compiles").read_text("utf-8").splitlines()), strict=True
    )
    assert modes == ("default", "default", "reduce-overhead")  # The first is the start-up.
    assert [len(set(x)) for x in folders] == [3, 3]


def test_a_wrong_gradient_fails_beside_a_right_loss():
    def wrong(*args):
        loss = task.function(*args)
        return 2 * loss - loss.detach()

    task = gpu_tasks.load("train-8x256", "cpu", tiny=True)
    expected = task.results(task.function)
    assert gpu.checked_error(task, task.results(task.function), expected) < 1e-6
    with pytest.raises(AssertionError, match=r"the gradient of .* is off"):
        gpu.checked_error(task, task.results(wrong), expected)


def test_a_cache_that_is_not_written_fails_beside_right_logits():
    def wrong(token, position, caches):
        return task.function(token, position, copies.setdefault(0, copy.deepcopy(caches)))

    task, copies = gpu_tasks.load("decode-16-tokens", "cpu", tiny=True), {}
    expected = task.results(task.function)
    with pytest.raises(AssertionError, match="the KV cache is off"):
        gpu.checked_error(task, task.results(wrong), expected)


def test_decoding_with_a_cache_agrees_with_a_prefill():
    torch.manual_seed(0)
    model, ids = gpu_models.llama(tiny=True).float(), torch.randint(30, (1, 5))
    caches, positions = [(torch.randn(1, 2, 8, 4), torch.randn(1, 2, 8, 4))], torch.arange(5)
    with torch.no_grad():
        steps = [model(ids[:, k], k, caches) for k in positions.split(1)]
        torch.testing.assert_close(torch.cat(steps, 1), model(ids, positions))


def test_the_summary_holds_each_figure_against_its_goal():
    def row(speed, cold):
        return {"Rushlight, × Inductor": speed, "Rushlight: cold, s": cold, "Inductor: cold, s": 10}

    assert gpu_goal.summary({"a": row(8, 1), "b": row(0.5, 9), "c": {}}).splitlines() == [
        "- Workloads measured: 2 of 3. The goal, all, is missed.",
        "- Speed over Inductor's, geometric mean: 2.000. The goal, at least 1, is met.",
        "- Speed over Inductor's, minimum: 0.500, in b. The goal, at least 0.85, is missed.",
        "- Cold time over Inductor's, geometric mean: 0.300; maximum: 0.900, in b."
        " The goal, a mean under 0.5, is met.",
    ]


@pytest.mark.parametrize(
    ("fault", "outcome", "ending"),
    [
        ("hangs", "timed out", "The time ran out"),
        ("lambda: signals_the_runner(signal.SIGSTOP)", "interrupted", "The time ran out"),
        (
            "lambda: signals_the_runner(signal.SIGKILL)",
            "interrupted",
            "The runner ended with status -9",
        ),
    ],
    ids=["a case hangs", "the runner hangs", "the runner dies"],
)
def test_the_time_holds_and_no_process_is_left(fault, outcome, ending, start, tmp_path):
    assert start(f"only({fault})", "--seconds", "6").wait(15) == 1
    assert outcomes(tmp_path) == {"test/first": "passed", "test/fault": outcome}
    assert ending in report(tmp_path) and "## Not reached\n\ntest/last\n" in report(tmp_path)
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text("utf-8"))))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_kill_loses_nothing(number, start, tmp_path):
    process = start("only(hangs)", "--seconds", "8")
    wait_until(lambda: (tmp_path / "pid").exists() and "| kept |" in report(tmp_path))
    process.send_signal(number)
    process.wait(15)
    last = "interrupted" if number == signal.SIGINT else "running"
    assert outcomes(tmp_path) == {"test/first": "passed", "test/fault": last}
    wait_until(lambda: has_ended(int((tmp_path / "pid").read_text("utf-8"))))


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "There is no GPU"),
        ("sys.modules['torch'] = None", "Install the dependencies"),
    ],
)
def test_it_says_what_is_missing(setup, message, start, tmp_path):
    process = start(setup)
    assert message in process.communicate()[0] and process.returncode == 1
    assert message in report(tmp_path) and not outcomes(tmp_path)
