"""Runs a few lines of Python in a real sandbox, and makes a package for pip to install."""

import asyncio
import json
import os
import sys
import zipfile

import pytest

from grouphead_service.agent.isolation.sandbox import Request, Sandboxes
from grouphead_service.agent.process import ProcessSpec, run_process

PRELUDE = """
import json, os
def can(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
reads = lambda path: can(lambda: open(path).read())
writes = lambda path: can(lambda: open(path, "a").close())
"""


def require_sandbox(folder):
    if problem := Sandboxes(folder).problem():
        pytest.skip(problem)


def answer(sandboxes, expression, **request):
    """The expression's value in a new sandbox, and the notices that came with that."""

    async def run():
        folder = sandboxes.work_folder / f"attempt-{os.urandom(4).hex()}"
        folder.mkdir()
        kill, log = asyncio.Event(), folder / "log"
        command = [sys.executable, "-IS", "-c", f"{PRELUDE}\nprint(json.dumps({expression}))"]
        async with sandboxes.running(Request(folder, (), **request), kill, notices.append) as box:
            await run_process(ProcessSpec(command, box.variables, log, sandbox=box), id, kill)
        return log.read_text()

    notices = []
    printed = asyncio.run(run())
    assert "Traceback" not in printed, printed
    return json.loads(printed), notices


def write_wheel(folder, value, name="gh_sample"):
    """It holds a module of that name, whose VALUE is as given."""
    path, info = folder / f"{name}-1.0-py3-none-any.whl", f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": f"VALUE = {value!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
        "Requires-Dist: numpy\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path
