"""Holds a cluster up until Ctrl-C, for trying things by hand."""

import argparse
import signal
from pathlib import Path

import pytest

from tests.deploy.cluster.launch import running

parser = argparse.ArgumentParser(prog="python -m tests.deploy.cluster", description=__doc__)
parser.add_argument("folder", type=Path, help="a new folder, for the cluster's files")
parser.add_argument("archives", type=Path, nargs="*", help="images to load, as docker-archives")
arguments = parser.parse_args()
if arguments.folder.exists():
    parser.error(f"{arguments.folder} exists already; remove it, or name another")

signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with running(arguments.folder) as cluster:
        for archive in arguments.archives:
            cluster.load(archive)
        print(f"Ready. Try: {cluster.folder}/enter kubectl get nodes", flush=True)
        signal.pause()
except KeyboardInterrupt:
    pass
except (AssertionError, RuntimeError, pytest.fail.Exception) as error:
    raise SystemExit(str(error)) from None
