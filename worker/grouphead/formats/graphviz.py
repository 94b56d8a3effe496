"""Text in Graphviz's DOT language, and pictures from it."""

import re
import shutil
import subprocess
from collections.abc import Iterable

from grouphead.errors import GroupheadError

_LAYOUT_SECONDS = 120

STYLE = """\
  graph [ranksep=0.25, nodesep=0.35, pad=0.2]
  node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=11, color="#555555"]
  edge [fontname=Helvetica, fontsize=9, fontcolor="#444444", color="#777777", arrowsize=0.7]"""


def quoted(lines: Iterable[str]) -> str:
    """Graphviz reads backslashes and HTML's entities even within quotes."""
    printable = (re.sub(r"[\x00-\x1f\x7f]", " ", line[:200]) for line in lines)
    escaped = (re.sub(r'["\\]', r"\\\g<0>", line).replace("&", "&amp;") for line in printable)
    return '"' + "\\n".join(escaped) + '"'


def lay_out(source: bytes, kind: str, other_way: str) -> bytes:
    """`other_way` is the advice for when that fails."""
    if (program := shutil.which("dot")) is None:
        raise GroupheadError(
            f"Graphviz's dot, which lays out the picture, is not on PATH; install the system's "
            f"graphviz package, or {other_way}"
        )
    try:
        done = subprocess.run(
            [program, f"-T{kind}"], input=source, capture_output=True, timeout=_LAYOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise GroupheadError(
            f"dot took over {_LAYOUT_SECONDS} s on this net; {other_way}"
        ) from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip()
        raise GroupheadError(f"dot failed ({cause}); choose another format, or {other_way}")
    return done.stdout
