"""CPU quotas, from stand-ins for the files of cgroups of both versions."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

import rushlight
from rushlight.runtime import threads
from rushlight.runtime.threads import Service
from rushlight.support import platform
from rushlight.support.platform import cgroups


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


def stand_in(root, listing, files):
    for name, text in {"../../../proc/self/cgroup": listing, **files}.items():
        path = root / os.path.normpath(f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("listing", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 128),
        ("0::/", {"cpu.max": "20000000 100000"}, 128),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/pod/a:b", {"pod/cpu.max": "250000 100000", "pod/a:b/cpu.max": "max 100000"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/", version_1("cpu,cpuacct", 400000), 4),
        ("1:cpu:/job", version_1("cpu", -1) | version_1("cpu/job", 100000), 1),
        ("2:cpuacct,cpu:/docker/1f", version_1("cpu", 200000), 2),
        ("no listing", {}, 128),
        ("1:cpu:/", version_1("cpu", -1), 128),
    ],
)
def test_a_quota_limits_the_cpus_of_a_large_host(listing, files, cpus, tmp_path, monkeypatch):
    stand_in(tmp_path, listing, files)
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(platform, "cpu_quota", platform.cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    assert platform.usable_cpus() == cpus


@pytest.mark.parametrize(("quota", "started"), [(1, 0), (3, 2)])
def test_a_loaded_file_keeps_to_the_quota(quota, started, tmp_path):
    rushlight.export(torch.sin, (torch.ones(1 << 20),)).compile().save(tmp_path / "sin.rush")
    stand_in(tmp_path, "0::/", {"cpu.max": f"{quota}00000 100000"})
    script = """if True:
        import os, pathlib, numpy, rushlight
        from rushlight.support.platform import cgroups
        cgroups.ROOT, os.sched_getaffinity = pathlib.Path(), lambda _: range(128)
        before = len(os.listdir("/proc/self/task"))
        rushlight.load("sin.rush")(numpy.ones(1 << 20, "f"))
        print(len(os.listdir("/proc/self/task")) - before)
    """
    environment = {name: x for name, x in os.environ.items() if name != "OMP_NUM_THREADS"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert int(printed) == started


def table_for(wanted):
    count, address = threads.services.__wrapped__(wanted)
    return count, [*(ctypes.c_int64 * len(Service)).from_address(address)]


def test_pytorchs_count_is_cut_to_the_quota_unless_the_environment_sets_it(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    (_, within), (count, cut) = table_for(2), table_for(64)
    assert count == 2 and cut[Service.PARALLEL] not in (0, within[Service.PARALLEL])
    assert within[Service.SPINS] == cut[Service.SPINS] > 0
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    count, asked = table_for(64)
    assert (count, asked[Service.PARALLEL]) == (64, within[Service.PARALLEL])
    assert asked[Service.SPINS] == 0 and asked[Service.YIELDS] < within[Service.YIELDS]


def test_more_threads_than_the_affinity_allows_do_not_spin(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 9, 27})
    assert platform.usable_cpus() == 3
    assert [table_for(n)[1][Service.SPINS] > 0 for n in (3, 4)] == [True, False]


@pytest.mark.slow
def test_a_caller_that_openmp_has_pinned_is_not_taken_for_a_crowded_one():
    script = """if True:
        import ctypes, os
        cpus = len(os.sched_getaffinity(0))
        import torch
        from rushlight.runtime import threads
        threads.cpu_quota = lambda: cpus
        tables = [(ctypes.c_int64 * 8).from_address(threads.services(n)[1]) for n in (cpus, 999)]
        assert len(os.sched_getaffinity(0)) == 1 and tables[0][threads.Service.SPINS] > 0
        assert [*tables[0]] == [*tables[1]]
    """
    environment = {k: x for k, x in os.environ.items() if not k.startswith("OMP_")}
    environment |= {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
