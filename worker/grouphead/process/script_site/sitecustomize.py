"""Python runs this as it starts, since `grouphead python` has put this folder on PYTHONPATH.

So the script is run by Python itself, and `import caffe` works in the processes that it starts. One
of those may be another Python, however old, and that one is left as it is.
"""

import importlib
import json
import os.path
import sys


def _start():  # type: ignore[no-untyped-def]
    place = json.loads(os.environ.get("GROUPHEAD_WORKER_SCRIPT", "{}"))
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if folder != here]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # The one that this file hides.
    except ImportError:
        sys.modules[__name__] = own
    if place.get("prefix") == sys.prefix:
        importlib.import_module("grouphead.process.rendezvous.script").start(place)


_start()  # type: ignore[no-untyped-call]
