"""Writing files: what a killed writer leaves, what concurrent ones do, permissions and syncing."""

import errno
import mmap
import os
import stat
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from saved.programs import RELU as SAVED
from systems import WINDOWS

import rushlight
from rushlight.runtime import cache
from rushlight.support import scratch
from rushlight.support.files import replacing
from rushlight.support.formats import format_of
from rushlight.support.platform import system
from rushlight.tools.tensors import read_arrays

WRITER = """
import pathlib, sys
from rushlight.support.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as path:
    path.write_text("theirs")
    (path.parent / ".tmp-of-a-library").touch()
    print(flush=True)
    sys.stdin.read()
"""


def paused_writer(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writer = subprocess.Popen([sys.executable, "-c", WRITER, path], **pipes)
    assert writer.stdout.readline()
    return writer


def write(path, text):
    with replacing(path) as new:
        new.write_text(text)


def contents(folder):
    return {x.name: x.read_text("utf-8") for x in folder.iterdir()}


def test_a_save_removes_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    mine = {"a": "old", ".notes.partial": "mine", ".rushlight-mine.lock": "mine"}
    for name, text in mine.items():
        (tmp_path / name).write_text(text)
    with paused_writer(tmp_path / "live") as live, paused_writer(tmp_path / "a") as killed:
        killed.kill()
        assert killed.wait() and len([*tmp_path.glob(".rush*.partial")]) == 2
        write(tmp_path / "b", "new")
    assert live.returncode == 0
    assert contents(tmp_path) == mine | {"b": "new", "live": "theirs"}


def test_clearing_the_cache_removes_its_own_files_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_CACHE_DIR", str(tmp_path))
    folder, key = cache.private_folder(), cache.key_of(b"live")
    cache.write(cache.key_of(b"old"), b"code")
    (folder / ".0123456789abcdef.partial").write_text("from the first release")
    (folder / "notes.txt").write_text("mine")
    with paused_writer(folder / key) as live, paused_writer(folder / "0") as killed:
        killed.kill()
        killed.wait()
        assert cache.trim(folder, 0) == []
    assert live.returncode == 0 and contents(folder) == {"notes.txt": "mine", key: "theirs"}


def test_threads_that_save_in_one_folder_all_succeed(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda k: write(tmp_path / str(k % 4), str(k % 4)), range(400)))
    assert contents(tmp_path) == {k: k for k in "0123"}


def test_a_writer_that_is_swept_before_it_locks_starts_again(tmp_path, monkeypatch):
    lock, names = system.lock, []

    def late(file, wait):
        if wait and names.append(file.name) is None and len(names) == 1:
            scratch.sweep(tmp_path)
        lock(file, wait)

    monkeypatch.setattr(system, "lock", late)
    with replacing(tmp_path / "a") as new:
        scratch.sweep(tmp_path)
        new.write_text("new")
    # Windows may put off a removal until the file is closed, and then the first lock serves.
    assert (WINDOWS or len(names) == 2) and contents(tmp_path) == {"a": "new"}


def test_without_locks_saves_work_and_sweep_nothing(tmp_path, monkeypatch):
    def refuse(file, wait):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(system, "lock", refuse)
    with replacing(tmp_path / "a") as new:
        write(tmp_path / "b", "b")
        new.write_text("a")
    assert contents(tmp_path) == {"a": "a", "b": "b"}


def test_a_saved_executable_is_synced_and_then_its_folder(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "a.rush"
    monkeypatch.setattr(os, "fsync", lambda x: synced.append((os.fstat(x).st_ino, path.exists())))
    rushlight.load(SAVED).save(path)
    folder = [] if WINDOWS else [(tmp_path.stat().st_ino, True)]  # Windows opens no folder.
    assert synced == [(path.stat().st_ino, False), *folder]


@pytest.mark.posix
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_new_files_follow_the_umask_and_replaced_ones_keep_their_mode(tmp_path, monkeypatch, umask):
    monkeypatch.setenv("RUSHLIGHT_DUMP", str(tmp_path / "dump"))
    before = os.umask(umask)
    try:
        program = rushlight.export(torch.nn.Linear(2, 2), (torch.ones(2),))
        program.save_mlir(tmp_path / "a.mlir", "linalg")
        program.save_object(tmp_path / "a.o")
        program.compile().save(tmp_path / "a.rush")
    finally:
        os.umask(before)
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask
    (weights := tmp_path / "a.safetensors").chmod(0o640)
    program.save_mlir(tmp_path / "a.mlir", "linalg")
    assert stat.S_IMODE(weights.stat().st_mode) == 0o640


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "name", "action"),
    [
        (os, "listdir", lambda x: write(x / "a", "a")),
        (os.path, "realpath", lambda x: write(x / "a", "a")),
        pytest.param(os, "lstat", lambda x: write(x / "a", "a"), marks=pytest.mark.posix),
        (os, "replace", lambda x: write(x / "a", "a")),
        (system, "lock", lambda x: write(x / "a", "a")),
        (Path, "unlink", lambda x: write(x / "a", "a")),
        (system, "opener", lambda x: format_of(SAVED)),
        (zipfile, "_EndRecData", lambda x: format_of(x / "x.npz")),
        (zipfile, "_EndRecData", lambda x: read_arrays(x / "x.npz")),
        (np, "load", lambda x: read_arrays(x / "x.npz")),
        (mmap, "mmap", lambda x: rushlight.load(SAVED)),
        (Path, "read_bytes", lambda x: cache.read("0")),
        (Path, "write_bytes", lambda x: cache.write("0", b"")),
        (Path, "open", lambda x: rushlight.export(x / "x.npz")),
    ],
)
def test_a_timeout_is_not_taken_for_the_systems_error(tmp_path, monkeypatch, owner, name, action):
    monkeypatch.setenv("RUSHLIGHT_CACHE_DIR", str(tmp_path))
    np.savez(tmp_path / "x.npz", np.ones(2))
    assert rushlight.export  # Imported before anything is broken.
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="mine"):
        patch.setattr(owner, name, raising(TimeoutError("mine")))
        action(tmp_path)


def test_a_timeout_that_the_caller_is_handling_is_not_raised_again(tmp_path):
    (path := tmp_path / "cut.npz").write_bytes(b"PK\3\4")
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(rushlight.InputError, match="cannot read"):
            read_arrays(path)
        write(path, "new")
    assert path.read_text("utf-8") == "new"


def test_a_mapping_that_finds_no_memory_is_a_memory_error(monkeypatch):
    monkeypatch.setattr(mmap, "mmap", raising(OSError(errno.ENOMEM, "Cannot allocate memory")))
    with pytest.raises(MemoryError):
        rushlight.load(SAVED)


def test_no_writer_takes_a_folder_or_a_stream_for_a_file(tmp_path):
    program = rushlight.export(torch.nn.Linear(2, 2), (torch.ones(2),))
    savers = [program.compile().save, program.save_object, lambda x: program.save_mlir(x, "tosa")]
    savers.append(rushlight.explain(program, (torch.ones(2),)).save_html)
    with (tmp_path / "log").open("w") as log:
        for save in savers:
            stream = "NUL" if WINDOWS else f"/dev/fd/{log.fileno()}"
            for name in (f"{tmp_path}/out/", f"{tmp_path}/out/.", stream):
                with pytest.raises(rushlight.InputError, match="name a file"):
                    save(name)
        log.write("mine")
    assert contents(tmp_path) == {"log": "mine"}
