"""The files that the command reads and writes, and the slips that people make with them."""

import json
import os
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner
from systems import WINDOWS
from torch import nn

import rushlight
from rushlight.tools.command import main

X, Y = np.float32([1, 2, 3]), np.float32([4, 6, 9])


class Constants(nn.Module):
    def forward(self, x, power, pair, *, use_cache=True, mode="sum"):
        return (x**power - pair[0] * pair[1]) * (7 if use_cache or mode != "sum" else 1)


class Keywords(nn.Module):
    def forward(self, x, y):
        return x - y


class Counted(nn.Module):
    def forward(self, x, count):
        return x * count


def invoke(line, code=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def report(line):
    return json.loads(invoke(f"{line} --json").stdout)


def values(line):
    return report(f"run {line}")["results"]["output"]["values"]


def contents():
    return {x: x.read_bytes() for x in Path().iterdir() if x.is_file()}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, x, y = tmp_path_factory.mktemp("files"), torch.ones(3), torch.ones(3)
    for name, *call, shapes in [
        ("model", nn.Linear(3, 2), (x,), {}, None),
        ("constants", Constants(), (x, 2, (y, 3)), {"use_cache": False, "mode": "sum"}, None),
        ("keywords", Keywords(), (), {"y": y, "x": x}, None),
        ("counted", Counted(), (x, 5), {}, (None, torch.export.Dim.DYNAMIC)),
        ("half", nn.Tanh(), (x.bfloat16(),), {}, None),
    ]:
        exported = torch.export.export(*call, dynamic_shapes=shapes)
        torch.export.save(exported, folder / f"{name}.pt2")
        invoke(f"compile {folder}/{name}.pt2 -o {folder}/{name}.rush")
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", Y)
    np.savez(folder / "x.npz", X)
    return folder


@pytest.fixture(autouse=True)
def within(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def refused(line, *words):
    before = contents()
    (message,) = invoke(line, code=1).stderr.splitlines()
    assert all(word in message for word in words), message
    assert contents() == before


@pytest.fixture
def no_work(monkeypatch):
    """A refusal must come before any model is read."""
    for owner in (torch.export, rushlight):
        monkeypatch.setattr(owner, "load", lambda *_: pytest.fail("a model was read"))


def test_a_file_that_was_not_named_is_not_replaced(no_work):
    safetensors.numpy.save_file({"mine": X}, "model.safetensors", {"format": "pt"})
    refused("export model.pt2 -d linalg -o model.mlir", "model.safetensors", "--inline-weights")
    Path("model.h").write_text("/* Calls the model, compiled by Rushlight for us. */\n")
    refused("compile model.pt2 -o model.o", "model.h", "another name")


@pytest.mark.posix
def test_a_header_that_links_to_its_object_file_is_refused(no_work):
    Path("link.h").symlink_to("link.o")
    refused("compile model.pt2 -o link.o", "link.h")


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("compile model.pt2 -o", "model.pt2"),
        ("export model.pt2 -d graph -o", "model.pt2"),
        ("export model.pt2 -d tosa -o", "model.pt2"),
        ("explain model.pt2 x.npy --html", "model.pt2"),
        ("explain model.pt2 x.npy --html", "x.npy"),
        ("run model.rush x.npz -o", "model.rush"),
        ("run model.rush x.npz -o", "x.npz"),
    ],
)
def test_no_input_is_replaced(no_work, line, source):
    os.link(source, "hard.npz")
    if WINDOWS:  # Few of its users may make symbolic links.
        aliases = source.upper(), f"{source}."
    else:
        os.symlink(source, "soft.npz")
        os.symlink(".", "here")
        aliases = f"here/{source}", "soft.npz"
    for name in (source, os.path.abspath(source), "hard.npz", *aliases):
        refused(f"{line} {name}", f"is the input {source}", "another name")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *((f"compile model.pt2 -o m.{x}", "cc -shared") for x in ("so", "so.1", "DLL", "dylib")),
        *((f"compile model.pt2 -o m.{x}", "-o NAME.o") for x in ("a", "lib", "exe", "pyd")),
        ("export model.pt2 -d tosa -o m.SAFETENSORS", "another name"),
        ("run model.rush x.npy -o out.txt", "in .npz or .safetensors"),
        ("compile model.pt2 -o absent/m.rush", "there is no folder"),
        ("compile model.pt2 -o m.o --cpu z80", "unknown cpu"),
        ("compile model.pt2 -o .", "it is a folder"),
    ],
)
def test_a_name_that_would_mislead_is_refused(no_work, line, words):
    refused(line, words)


@pytest.mark.parametrize("name", ["-", "absent/"])
def test_an_output_must_name_a_file(no_work, name):
    assert "names no file" in invoke(f"export model.pt2 -d graph -o {name}", code=2).stderr


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("export model.pt2 -d linalg -o m.mlir", ["m.mlir", "m.safetensors"]),
        ("export model.pt2 -d linalg -o m.mlir --inline-weights", ["m.mlir"]),
        ("compile model.pt2 -o m.O", ["m.O", "m.h"]),
        ("compile model.pt2 -o m.obj", ["m.obj", "m.h"]),
        ("compile model.pt2 -o m", ["m"]),
        ("run model.rush x.npy -o m.npz", ["m.npz"]),
        ("explain model.pt2 --html m.html", ["m.html"]),
    ],
)
def test_every_file_is_named_and_can_be_written_again(line, names):
    before, text = {*os.listdir()}, invoke(line).stdout
    assert {*os.listdir()} - before == {*names} and all(f"Wrote {x} " in text for x in names)
    found = report(line)
    assert found["files"] == [{"path": x, "bytes": os.path.getsize(x)} for x in names]
    assert found["files"][0] == {"path": found["path"], "bytes": found["bytes"]}


def test_upper_case_extensions():
    expected = values("model.rush x.npy")
    for name in ("model.pt2", "x.npy", "x.npz"):
        os.rename(name, name.upper())
    safetensors.numpy.save_file({"input": X}, "X.SAFETENSORS")
    invoke("compile MODEL.PT2 -o MODEL.RUSH")
    assert [values(f"MODEL.RUSH X.{x}") for x in ("NPY", "NPZ", "SAFETENSORS")] == [expected] * 3
    for name, load in (("OUT.NPZ", np.load), ("OUT.SAFETENSORS", safetensors.numpy.load_file)):
        invoke(f"run MODEL.RUSH X.NPY -o {name}")
        assert load(name)["output"].tolist() == expected


def test_bfloat16_in_numpys_files():
    half = X.astype(ml_dtypes.bfloat16)
    np.save("raw.npy", half)
    np.savez("raw.npz", input=half)
    expected = torch.tensor(X).bfloat16().tanh().tolist()
    assert [values(f"half.rush {x}") for x in ("raw.npy", "raw.npz", "x.npy")] == [expected] * 3
    assert "as float32" in invoke("run half.rush raw.npy -o out.npz").stdout
    said = report("run half.rush raw.npy -o out.npz")["results"]["output"]
    assert said == {"dtype": "bfloat16", "shape": [3], "stored_as": "float32"}
    stored = np.load("out.npz")["output"]
    assert stored.dtype == np.float32 and stored.tolist() == expected
    np.save("again.npy", stored)
    assert report("verify half.pt2 again.npy") == report("verify half.pt2 raw.npy")
    np.save("fine.npy", X / 7)
    refused("run half.rush fine.npy", "round them first")


def test_arguments_by_position_with_constants_filled_in():
    np.savez("both.npz", X, Y.astype(">f4"))
    np.savez("all.npz", X, 2, Y)
    np.savez("named.npz", X, **{"pair[0]": Y, "use_cache": False})
    for files in ("x.npy y.npy", "x.npz y.npy", "both.npz", "all.npz", "named.npz"):
        assert values(f"constants.rush {files}") == (X**2 - Y * 3).tolist()
    assert report("bench constants.rush both.npz --seconds 0")["calls"] == 3
    assert report("verify constants.pt2 both.npz")["checked"] > 0
    assert report("explain constants.pt2 named.npz")["name"] == "constants.pt2"
    args = torch.tensor(X), 2, (torch.tensor(Y), 3)
    assert rushlight.verify("constants.pt2", args)
    assert rushlight.explain("constants.pt2", args).to_dict()["graphs"]
    np.savez("other.npz", X, Y, use_cache=True)
    for command in ("run constants.rush", "verify constants.pt2"):
        refused(f"{command} other.npz", "use_cache is True", "exported for False")
        refused(f"{command} x.npy", "pair[0] is missing")


def test_keywords_and_integers():
    np.savez("y.npz", y=Y)
    assert values("keywords.rush x.npy y.npz") == (X - Y).tolist()
    refused("run keywords.rush x.npy y.npy", "by name alone", "np.savez")
    np.savez("counted.npz", X, 4)
    assert values("counted.rush counted.npz") == (X * 4).tolist()
    assert report("verify counted.pt2 counted.npz")["checked"] > 0
    np.savez("twice.npz", input=X)
    refused("run model.rush x.npy twice.npz", "input is given twice")
    refused("run model.rush y.npz", "takes input, and no y")
    refused("run model.rush x.npy y.npy", "2 arrays by position")


def test_results_whose_names_coincide_are_all_kept():
    program = rushlight.export(lambda x: {"a.0": x + 1, "a": [x + 2]}, (torch.ones(3),))
    program.compile().save("a.rush")
    assert [x["values"][0] for x in report("run a.rush x.npy")["results"].values()] == [2, 3]


def test_a_file_of_the_wrong_kind_gets_the_remedy():
    for command in ("run", "bench"):
        refused(f"{command} model.pt2 x.npy", "rushlight compile model.pt2")
    refused("verify model.rush", "seems to be a saved executable", "rushlight run")
    refused("opt model.pt2", "-d graph")
    torch.save(torch.ones(3), "x.pt")
    refused("run model.rush x.pt", "torch.save", "np.save")
    with pytest.raises(rushlight.FormatError, match=r"seems to be a \.pt2 file.*rushlight\.export"):
        rushlight.load("model.pt2")


@pytest.mark.filterwarnings("always::rushlight.frontend.torch.export.training.TrainingModeWarning")
def test_training_mode_gets_one_line_on_standard_error():
    torch.export.save(torch.export.export(nn.Dropout(), (torch.ones(3),)), "a.pt2")
    for line in (
        "compile a.pt2 -o a",
        "export a.pt2 -d graph -o a",
        "verify a.pt2",
        "explain a.pt2",
    ):
        result = invoke(f"{line} --json")
        (note,) = result.stderr.splitlines()
        assert note.startswith("rushlight: note: ") and "model.eval()" in note
        assert json.loads(result.stdout)
    assert not invoke("compile model.pt2 -o a").stderr


def test_all_that_takes_a_pt2_file_says_that_it_unpickles():
    for name in ("export", "compile", "explain", "verify"):
        assert "unpickles" in invoke(f"{name} --help").stdout
    assert all(
        "unpickles" in x.__doc__ for x in (rushlight.export, rushlight.explain, rushlight.verify)
    )


def test_the_library_saves_an_executable_over_its_own_file_and_warns_of_a_misleading_name():
    run = rushlight.load("model.rush")
    expected = run(X).tolist()
    run.save("model.rush")
    assert run(X).tolist() == rushlight.load("model.rush")(X).tolist() == expected
    for save in (run.save, rushlight.export("model.pt2").save_object):
        with pytest.warns(UserWarning, match="cc -shared") as caught:
            save("m.so")
        assert [x.filename for x in caught] == [__file__]


@pytest.mark.filterwarnings("always::rushlight.support.formats.MisleadingNameWarning")
@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        *((f"compile model.pt2 -o m.{x}", "in .rush") for x in ("pt", "pt2", "c")),
        ("export model.pt2 -d graph -o m.mlir", "in .txt"),
        ("export model.pt2 -d tosa -o m.onnx", "in .mlir"),
        ("export model.pt2 -d tosa --inline-weights -o m.so", "in .mlir"),
        ("explain model.pt2 --html m.py", "in .html"),
    ],
)
def test_another_formats_extension_is_written_with_a_note(line, remedy):
    (note,) = invoke(line).stderr.splitlines()
    assert note.startswith("rushlight: note: ") and remedy in note
    assert os.path.getsize(line.split()[-1])


@pytest.mark.linux
def test_a_stream_is_refused_and_its_file_is_kept(no_work):
    with open("log.txt", "w") as log:
        os.symlink(f"/dev/fd/{log.fileno()}", "link")
        for name in (
            "/dev/stdout",
            f"/dev/fd/{log.fileno()}",
            f"/proc/self/fd/{log.fileno()}",
            "link",
        ):
            assert "names no file" in invoke(f"export model.pt2 -d graph -o {name}", code=2).stderr
        log.write("mine")
    assert Path("log.txt").read_text("utf-8") == "mine"


def test_an_edited_header_is_kept_and_the_first_releases_is_replaced():
    invoke(line := "compile model.pt2 -o m.o --cpu x86-64-v3-linux")  # That release's one system.
    text = (header := Path("m.h")).read_bytes()
    for edited in (text.replace(b"#ifdef", b"#define MINE 3\n#ifdef", 1), text + b"int mine;\n"):
        header.write_bytes(edited)
        refused("compile model.pt2 -o m.o", "m.h", "edited")
    released = re.sub(rb" Checksum: \w+", b"", text)
    assert released != text
    for unedited in (released, text.replace(b"\n", b"\r\n")):
        header.write_bytes(unedited)
        invoke(line)
        assert header.read_bytes() == text


def test_small_slips_get_their_remedies(monkeypatch):
    reason = "cannot read" if WINDOWS else "too long"
    assert reason in invoke(f"compile {'a' * 300}.pt2 -o m.rush", code=1).stderr
    Path("exiting_script.py").write_text("import sys; sys.exit(0)")
    monkeypatch.syspath_prepend(os.getcwd())
    refused("compile model.pt2 -o m.rush --import exiting_script", "it exits", "__main__")
    program = torch.export.load("model.pt2")
    program.example_inputs = None
    torch.export.save(program, "bare.pt2")
    for command in ("verify", "explain"):
        refused(f"{command} bare.pt2", "no example inputs", "give input files for input")
    assert report("verify bare.pt2 x.npy")["checked"] > 0
    for dtype in (np.float64, np.int32):
        np.save("other.npy", X.astype(dtype))
        for command in ("run model.rush", "verify model.pt2"):
            refused(f"{command} other.npy", "x.astype(np.float32)")
        refused("run half.rush other.npy", "x.astype(ml_dtypes.bfloat16)")


def test_complex_inputs():
    rushlight.export(lambda z: z.real * 2, (torch.ones(3) * 1j,)).compile().save("z.rush")
    np.save("z.npy", X.astype(np.complex64))
    assert values("z.rush z.npy") == (X * 2).tolist()
    refused("run z.rush x.npy", "x.astype(np.complex64)")
