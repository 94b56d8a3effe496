"""python -m tests.differential --caffe PYTHON --programs N --seed S"""

import argparse
import contextlib
import itertools
import json
import logging
import lzma
import sys
from collections import Counter
from pathlib import Path

from tests.differential import comparison, interpreter, programs, solver_programs
from tests.emulator import installation

SAMPLE = Path(__file__).with_name("sample.jsonl.xz")
SOLVER_SAMPLE = SAMPLE.with_name("solver_sample.jsonl.xz")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.differential")
    parser.add_argument("--caffe", required=True, help="a Python that can import BVLC Caffe 1.0")
    parser.add_argument("--programs", type=int, default=100, help="how many to compare")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program")
    parser.add_argument("--solvers", action="store_true", help="draw programs that have a solver")
    parser.add_argument("--device", default="cpu", help="cpu, reference, emulated or cuda")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures to shrink")
    parser.add_argument("--record", action="store_true", help="make them the recorded sample")
    return parser.parse_args()


def compare(arguments, caffe, device):
    def fault(program, expected=None):
        expected = expected or caffe(program)
        return not expected[1] and comparison.difference(
            expected, comparison.run_ours(program, device)
        )

    counts, recorded = Counter(), []
    for seed in itertools.count(arguments.seed):
        if counts["agree"] + counts["differ"] == arguments.programs:
            break
        program = (solver_programs if arguments.solvers else programs).generate(seed)
        expected = caffe(program)
        if expected[1]:
            counts["refused"] += 1
            if counts["refused"] > 20 + counts["agree"] + counts["differ"]:
                sys.exit(f"Caffe fails on most programs: {expected[1]}")
            continue
        found = fault(program, expected)
        if found and comparison.difference(expected, caffe(program | {"nudged": True})):
            counts["unstable"] += 1
            continue
        if arguments.record:
            recorded += [json.dumps(program), interpreter.encode(*expected)]
        counts["differ" if found else "agree"] += 1
        if found and counts["differ"] <= arguments.shrink:
            program = comparison.shrink(program, fault)
            found = f"{fault(program)}\n{programs.describe(program)}\n"
        if found:
            print(f"seed {seed}: {found}", flush=True)
    if arguments.record:
        (SOLVER_SAMPLE if arguments.solvers else SAMPLE).write_bytes(
            lzma.compress("\n".join(recorded).encode())
        )
    return counts


def main():
    arguments = parse_arguments()
    logging.getLogger("grouphead").addHandler(logging.NullHandler())
    is_emulated = arguments.device == "emulated"
    with (
        comparison.bvlc_caffe(arguments.caffe) as caffe,
        installation.installed() if is_emulated else contextlib.nullcontext(),
    ):
        counts = compare(arguments, caffe, "cuda:1" if is_emulated else arguments.device)
    print(
        f"{counts['agree']} of {arguments.programs} programs agree on {arguments.device}; "
        f"Caffe itself failed on {counts['refused']} more, and magnified its own rounding on "
        f"{counts['unstable']}"
    )
    return int(counts["differ"] > 0)


if __name__ == "__main__":
    sys.exit(main())
