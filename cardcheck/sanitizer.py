"""Runs a case of each kernel under compute-sanitizer.

This module is also the program that it watches: `python -m cardcheck.sanitizer TOOL WORK`.
"""

import importlib
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from cardcheck.item import Context, Figures, UnavailableError, require

_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) ", re.MULTILINE)
_DONE = "All cases ran."
_LIBRARY_OPS = ("Conv", "MatMul")
_CASES_OF_A_KIND = 3


def run(context: Context, tool: str) -> Figures:
    if context.emulated:
        _cases(tool, most=1)
        raise UnavailableError("compute-sanitizer needs a real card; a case ran without it")
    folders = (os.environ["PATH"], f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin")
    if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        raise UnavailableError("compute-sanitizer is neither on PATH nor in CUDA_HOME")
    faults, output = _watch(program, tool, "fault")
    if "Device not supported" in output:
        raise UnavailableError("compute-sanitizer does not support this card, or this sandbox")
    require(faults, f"{tool} missed a planted fault: {output[-1000:]}")
    faults, output = _watch(program, tool, "cases")
    report = "\n".join(line for line in output.splitlines() if line.startswith("====="))
    require(not faults, f"{tool} found {faults} faults:\n{report[:1500]}")
    require(faults == 0 and _DONE in output, f"the cases did not finish: {output[-1000:]}")
    return {"summary": "no fault, and the planted one was found", "cases": output.count("Case ")}


def _watch(program: str, tool: str, work: str) -> tuple[int | None, str]:
    """The number of faults, if the tool came to its summary, and all that was printed."""
    # Libraries probe for what a driver lacks, and the failed calls would count as faults.
    options = ["--tool", tool, "--report-api-errors", "no", "--print-limit", "20"]
    options += ["--launch-timeout", "0", *["--padding", "512"] * (tool == "memcheck")]
    command = [program, *options, sys.executable, "-m", __name__, tool, work]
    lines = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        assert process.stdout
        for line in process.stdout:
            print(line, end="")
            lines.append(line)
    counts = _SUMMARY.findall(output := "".join(lines))
    return sum(map(int, counts)) if counts else None, output


def _cases(tool: str, most: int | None = None) -> None:
    """A few cases of each op, and of each op in bfloat16, spread over the conformance suite."""
    from grouphead.backends.selection import open_backend
    from tests.backends.cases import CASES
    from tests.backends.cuda.cases import GPU_CASES
    from tests.backends.harness import Case, Trial

    kinds: dict[tuple[str, bool], list[Case]] = {}
    for case in (*CASES, *GPU_CASES):
        names = [type(op).__name__ for op in case.ops]
        # racecheck is slow on NVIDIA's kernels, which are not ours to mend.
        if tool == "memcheck" or not any(name.startswith(_LIBRARY_OPS) for name in names):
            kinds.setdefault((names[-1], "bfloat16" in case.name), []).append(case)
    chosen = [
        cases[index]
        for cases in kinds.values()
        for index in sorted(set(np.linspace(0, len(cases) - 1, _CASES_OF_A_KIND, dtype=int)))
    ]
    # These are the kernels with shared memory, and the sums that blocks share.
    chosen += [
        case
        for case in GPU_CASES
        if case.name.startswith(("FusedLoop", "LoopWithEpilogue", "RowLoop"))
    ]
    chosen += [
        case for case in CASES if case.name.startswith(("ScatterAdd-one", "ScatterAdd-wide"))
    ]
    chosen += [case for case in GPU_CASES if case.name.startswith("Map-transposes")][:4]
    backend = open_backend("cuda")
    # Some convolutions have no cuDNN plan on purpose, and their warning would fail a row.
    logging.disable(logging.WARNING)
    for case in list({case.name: case for case in chosen}.values())[:most]:
        print("Case", case.name)
        Trial(backend, case).check(seed=0)
    logging.disable(logging.NOTSET)


def _steps() -> None:
    """Whole steps, for the kernels that only the compiler's passes make."""
    import grouphead
    from benchmarks.workloads import WORKLOADS, small_gpt

    with tempfile.TemporaryDirectory() as folder:
        job = WORKLOADS["resnet50"].write(Path(folder), 2, precision="bfloat16", deterministic=True)
        print("Case ResNet-50")
        grouphead.Solver(job, device="cuda", keep=()).step()
        job = small_gpt(dropout=0.1).write(Path(folder), 2, precision="bfloat16")
        print("Case GPT")
        grouphead.Solver(job, device="cuda", keep=()).step()


def main(tool: str, work: str) -> None:
    cupy = importlib.import_module("cupy")
    # In a pool, an overrun would land in memory that the tool takes to be ours.
    cupy.cuda.set_allocator(None)
    if work == "fault":
        kernel = cupy.RawKernel(Path(__file__).with_name("faults.cu").read_text(), tool)
        kernel((1,), (64,), (cupy.empty(64, np.float32),))
    else:
        _cases(tool)
        if tool == "memcheck":
            _steps()
    cupy.cuda.runtime.deviceSynchronize()
    print(_DONE)


if __name__ == "__main__":
    main(*sys.argv[1:])
