"""ONNX files in Rushlight and in ONNX Runtime: four from Hugging Face, and the benchmark's models.

Each file is compiled once, with no example, and then checked and timed at several sizes. The
exported files are kept in build/onnx.
"""

import argparse
import functools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import timing
import torch
import workloads

import rushlight

Inputs = list[np.ndarray]
_FOLDER = Path(__file__).parents[1] / "build" / "onnx"
_MINILM = "Xenova/all-MiniLM-L6-v2"


def _published(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def _exported(name: str, axes: Sequence[int]) -> str:
    """A workload's model, with these axes of each argument dynamic."""
    if not (path := _FOLDER / f"{name}.onnx").exists():
        workload = workloads.load(name)
        args = tuple(torch.cat([x, x]) if 0 in axes else x for x in workload.args)
        shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in args]
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        _FOLDER.mkdir(parents=True, exist_ok=True)
        module = workload.module().eval()
        torch.onnx.export(module, args, path, dynamic_shapes=((*shapes,),), verbose=False)
    return str(path)


def _ids(*shape: int, low: int = 1000, high: int = 20000) -> np.ndarray:
    return np.random.default_rng(shape).integers(low, high, shape)


def _sentences(batch: int, length: int) -> Inputs:
    torch.manual_seed(0)
    return [x.numpy() for x in workloads.padded_tokens(batch, length)]


def _typed_sentences(batch: int, length: int) -> Inputs:
    return [*_sentences(batch, length), np.zeros((batch, length), np.int64)]


def _images(batch: int) -> Inputs:
    return [np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)]


def _piper(length: int) -> Inputs:
    """The two noise scales are zero, so that the voice is not random."""
    return [_ids(1, length, low=3, high=100), np.array([length]), np.array([0, 1, 0], np.float32)]


def _kokoro(length: int) -> Inputs:
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    return [_ids(1, length, low=16, high=100), style, np.ones(1, np.float32)]


_SENTENCES = [(1, 16), (8, 128)]
FILES: dict[str, tuple[Callable[[], str], Callable[..., Inputs], list[tuple[int, ...]]]] = {
    "minilm": (lambda: _published(_MINILM, "onnx/model.onnx"), _typed_sentences, _SENTENCES),
    "minilm-quantised": (
        lambda: _published(_MINILM, "onnx/model_quantized.onnx"),
        _typed_sentences,
        _SENTENCES,
    ),
    "piper": (
        lambda: _published(
            "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        ),
        _piper,
        [(30,), (120,)],
    ),
    "kokoro": (
        lambda: _published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        _kokoro,
        [(12,), (40,)],
    ),
    "minilm-exported": (lambda: _exported("minilm-1x16", (0, 1)), _sentences, _SENTENCES),
    "resnet-50": (lambda: _exported("resnet-50", (0,)), _images, [(1,), (3,)]),
    "dinov2-small": (lambda: _exported("dinov2-small", (0,)), _images, [(1,), (3,)]),
    "distilgpt2": (
        lambda: _exported("distilgpt2-1x64", (1,)),
        lambda n: [_ids(1, n)],
        [(64,), (200,)],
    ),
    "smollm2": (lambda: _exported("smollm2-1x32", (1,)), lambda n: [_ids(1, n)], [(32,), (200,)]),
}
"""For each: its path, what makes its inputs, and the sizes to make them at."""


def rows(names: Sequence[str], rounds: int, speeds: list[float]) -> Iterator[dict[str, Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    for name in names:
        find, make, sizes = FILES[name]
        path, start = find(), time.perf_counter()
        run = rushlight.export(path).compile()
        seconds, session = time.perf_counter() - start, onnxruntime.InferenceSession(path, options)
        for size in sizes:
            feed = {x.name: y for x, y in zip(session.get_inputs(), make(*size), strict=True)}
            calls = {
                "ours": functools.partial(run, **feed),
                "theirs": functools.partial(session.run, None, feed),
            }
            (ours, *_), (theirs, *_) = calls["ours"]().values(), calls["theirs"]()
            assert ours.shape == theirs.shape, f"{name}: {ours.shape}, not {theirs.shape}"
            times = timing.race(calls, rounds)
            speeds.append(timing.speed(times["ours"], times["theirs"]))
            yield {
                "Model": name,
                "Size": "×".join(map(str, size)),
                "Compile, s": f"{seconds:.1f}",
                "Difference": f"{np.linalg.norm(ours - theirs) / np.linalg.norm(theirs):.0e}",
                "ONNX Runtime, ms": f"{statistics.median(times['theirs']) * 1e3:.1f}",
                "Rushlight, × its speed": speeds[-1],
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=[*FILES], help=", ".join(FILES))
    parser.add_argument("--rounds", type=int, default=5)
    options, speeds = parser.parse_args(), list[float]()
    timing.print_machine()
    with torch.no_grad():
        timing.print_table(rows(options.files, options.rounds, speeds))
    print(f"\nGeometric mean: {statistics.geometric_mean(speeds):.2f}")


if __name__ == "__main__":
    main()
