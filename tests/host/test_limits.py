"""On made-up files, laid out as the kernel's documentation of cgroups gives them."""

import os
import resource
from pathlib import PurePosixPath
from types import SimpleNamespace

import psutil
import pytest

from grouphead.errors import InputError
from grouphead.host import limits
from grouphead.host.devices import CPU
from grouphead.host.environment import worker_environment

GIB = 2**30
UNLIMITED = 9223372036854771712

VERSION_2 = "30 24 0:26 / {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = """\
31 30 0:27 / {top}/unified rw shared:5 - cgroup2 cgroup2 rw
33 30 0:29 {root} {top}/cpuset rw shared:7 - cgroup cgroup rw,cpuset
34 30 0:30 {root} {top}/cpu,cpuacct rw shared:8 - cgroup cgroup rw,cpu,cpuacct
35 30 0:31 {root} {top}/memory rw shared:9 - cgroup cgroup rw,memory"""


def version_2(own, limited):
    """6.5 cores and 8 GiB, of which 5 are in use and 2 of those hold cached files."""
    files = {
        f"{own}/memory.max": "max",
        f"{own}/cpu.max": "max 100000",
        f"{limited}/memory.events": "oom 9\noom_kill 7\noom_group_kill 0",
        f"{own}/memory.events": "oom 9\noom_kill 4\noom_group_kill 0",
        f"{limited}/memory.max": 8 * GIB,
        f"{limited}/memory.current": 5 * GIB,
        f"{limited}/memory.stat": f"file {3 * GIB}\nactive_file {GIB}\ninactive_file {GIB}",
        f"{limited}/cpu.max": "650000 100000",
    }
    return f"0::/{own}", VERSION_2, "/", files


def version_1(own, limited, root="/"):
    files = {
        f"memory/{own}/memory.limit_in_bytes": UNLIMITED,
        f"memory/{own}/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 4",
        f"cpu,cpuacct/{own}/cpu.cfs_quota_us": -1,
        f"cpu,cpuacct/{own}/cpu.cfs_period_us": 100000,
        f"memory/{limited}/memory.limit_in_bytes": 8 * GIB,
        f"memory/{limited}/memory.usage_in_bytes": 5 * GIB,
        f"memory/{limited}/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
        f"cpu,cpuacct/{limited}/cpu.cfs_quota_us": 325000,
        f"cpu,cpuacct/{limited}/cpu.cfs_period_us": 50000,
    }
    path = PurePosixPath(root, own)
    return f"5:cpuset:/\n4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/", VERSION_1, root, files


LAYOUTS = {
    "container": version_2("", ""),
    "systemd": version_2("user.slice/user-7.slice/run-r1:2.scope", "user.slice/user-7.slice"),
    "slurm": version_2("slurmstepd.scope/job_3/step_0/user/task_0", "slurmstepd.scope/job_3"),
    "old container": version_1("", "", root="/docker/4f1c"),
    "old slurm": version_1("slurm/uid_7/job_3/step_0/task_0", "slurm/uid_7/job_3"),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """On a host of 64 cores and 512 GiB."""
    host = SimpleNamespace(total=512 * GIB, available=400 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128))
    monkeypatch.setattr(resource, "getrlimit", lambda kind: [resource.RLIM_INFINITY] * 2)
    monkeypatch.setattr(limits, "_PROC", tmp_path / "proc")
    own = SimpleNamespace(rss=GIB, vms=30 * GIB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: own)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMP_NUM"))]:
        monkeypatch.delenv(name)

    def write(membership, mounts, root, files):
        mounts = mounts.format(top=tmp_path / r"c\040groups", root=root)
        files = {f"c groups/{name}": text for name, text in files.items()}
        files |= {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
        for name, text in (files | {"proc/vmstat": "pgfault 5\noom_kill 90"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_limit_counts_on_whichever_cgroup_it_is_set(lay_out, layout):
    lay_out(*layout)
    assert (limits.memory_capacity(), limits.free_memory()) == (8 * GIB, 5 * GIB)
    assert limits.count_oom_kills() == 4
    assert worker_environment({}, [CPU, CPU], 0, None)["OMP_NUM_THREADS"] == "3"


@pytest.mark.parametrize(
    "layout",
    [
        ("", "", "/", {}),
        ("0::/a", VERSION_2, "/", {"a/memory.max": "max", "a/cpu.max": "max 100000"}),
        ("0::/a", VERSION_2, "/", {"b/memory.max": GIB, "b/cpu.max": "1 100000"}),
        ("4:memory:/", VERSION_1, "/", {"memory/memory.limit_in_bytes": UNLIMITED}),
    ],
)
def test_with_no_limit_the_host_is_the_limit(lay_out, layout):
    lay_out(*layout)
    assert (limits.memory_capacity(), limits.free_memory()) == (512 * GIB, 400 * GIB)
    assert (limits.cores(), limits.memory_limit(), limits.count_oom_kills()) == (64, None, 90)


def test_less_than_a_core_is_one_core(lay_out):
    lay_out("0::/", VERSION_2, "/", {"cpu.max": "50000 100000"})
    assert limits.cores() == 1


@pytest.mark.parametrize(
    ("share", "quota", "threads"),
    [
        ("0.5", "max", 32),
        (" 1/3\r", "max", 21),
        (".001", "max", 1),
        ("1", "max", 64),
        ("", "max", 64),
        ("0.5", "800000", 8),
        ("0.5", "4000000", 32),
    ],
)
def test_containers_share_the_machine_but_not_their_quotas(
    lay_out, monkeypatch, share, quota, threads
):
    lay_out("0::/", VERSION_2, "/", {"cpu.max": f"{quota} 100000"})
    monkeypatch.setenv("GROUPHEAD_CPU_SHARE", share)
    environment = worker_environment({}, [CPU], 0, None)
    assert environment["OMP_NUM_THREADS"] == environment["GROUPHEAD_WORKER_CORES"] == str(threads)


@pytest.mark.parametrize("share", ["0", "2", "-0.5", "50%", "0,5", "1/0", "nan", "1e-999999999"])
def test_a_share_must_be_a_fraction(monkeypatch, share):
    monkeypatch.setenv("GROUPHEAD_CPU_SHARE", share)
    with pytest.raises(InputError, match=f'GROUPHEAD_CPU_SHARE is "{share}"; give a fraction'):
        limits.cores()


def test_address_space_in_use_is_not_free(lay_out, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: [100 * GIB] * 2)
    assert (limits.memory_capacity(), limits.free_memory()) == (100 * GIB, 70 * GIB)
    assert str(limits.memory_limit()) == "`ulimit -v` allows 100 GiB"


@pytest.mark.parametrize(
    ("granted", "cores", "gibibytes"),
    [
        ({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 4, "MEM_PER_NODE": 16384}, 8, 16),
        ({"CPUS_ON_NODE": 8, "MEM_PER_CPU": 512}, 8, 4),
        ({"CPUS_PER_TASK": 3, "MEM_PER_CPU": 2048}, 3, 6),
        ({"GPUS_ON_NODE": 2, "MEM_PER_GPU": 10240, "MEM_PER_CPU": 100}, 64, 20),
        ({"CPUS_ON_NODE": 128, "MEM_PER_NODE": 0}, 64, 512),
        ({"CPUS_ON_NODE": "", "MEM_PER_NODE": "all"}, 64, 512),
    ],
)
def test_what_slurm_grants_counts_with_no_cgroup(lay_out, monkeypatch, granted, cores, gibibytes):
    for name, value in granted.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (limits.cores(), limits.memory_capacity()) == (cores, gibibytes * GIB)
    assert limits.free_memory() == min(gibibytes - 1, 400) * GIB


def test_slurms_cgroup_may_allow_more_than_was_asked_for(lay_out, monkeypatch):
    lay_out(*LAYOUTS["slurm"])
    monkeypatch.setenv("SLURM_JOB_ID", "3")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4096")
    assert str(limits.memory_limit()) == "the Slurm job allows 8 GiB"
