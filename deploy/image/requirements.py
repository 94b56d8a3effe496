"""requirements.py [EXTRAS]: prints what pyproject.toml needs, with those comma-separated extras."""

import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]


def needs(extras: str) -> Iterator[str]:
    known = project["optional-dependencies"]
    for extra in re.findall(r"[^,\s]+", extras):
        if extra not in known:
            sys.exit(f'there is no extra "{extra}"; choose from {", ".join(known)}')
        for each in known[extra]:
            own = re.fullmatch(r"grouphead\[(.*)\]", each)
            yield from needs(own[1]) if own else [each]


print(*project["dependencies"], *needs(",".join(sys.argv[1:])), sep="\n")
