import subprocess
import sys

import psutil

from grouphead_service.agent.isolation.memory import memory_in_use

_SHARER = """
import mmap, os, sys
own, shared = b"x" * (40 << 20), mmap.mmap(-1, 20 << 20)
with open(sys.argv[1], "rb") as file:
    mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
os.fork(), os.fork()
shared[::4096] = mapped[: 20 << 20 : 4096]
os.write(1, b".")
sys.stdin.read()
"""


def test_shared_pages_count_once_and_those_of_files_not_at_all(tmp_path):
    with (tmp_path / "data").open("wb") as data:
        data.truncate(20 << 20)
    command = [sys.executable, "-IS", "-c", _SHARER, tmp_path / "data"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.read(4) == b"...."
        pids = [parent.pid, *(each.pid for each in psutil.Process(parent.pid).children(True))]
        on_tmpfs = subprocess.getoutput(f"stat -fc %T {tmp_path}") == "tmpfs"
        assert 60 <= (memory_in_use(pids) >> 20) - 20 * on_tmpfs < 75
        assert 140 <= memory_in_use(pids, shared_bytes=100 << 20) >> 20 < 155
