"""What the `deploy` tests need of the machine. They fail without it, since they were asked for."""

import os
import shutil

import pytest


def require(*programs, **packages):
    """Root, and programs. A keyword gives a program's package, if that has another name."""
    wanted = {name: name for name in programs} | packages
    lacks = ["root"] if os.getuid() else []
    lacks += [
        f"{name} (from the package {package})"
        for name, package in wanted.items()
        if not shutil.which(name)
    ]
    if lacks:
        message = f"the deploy tests need {', '.join(lacks)}; see docs/deploy-testing.md"
        pytest.fail(message, pytrace=False)
