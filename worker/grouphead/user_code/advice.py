"""What to change in code that fails, above all where it was written for Python 2 or old NumPy."""

import re
from pathlib import Path

from grouphead.errors import SMALLER_SHARDS

_PYTHON_2_FORMS = {
    r"\bprint\s+[^\s(=]": "write print(...)",
    r"\bexec\s+[^\s(=]": "write exec(...)",
    r"\bexcept\s+(\(.*\)|[\w.]+)\s*,\s*\w+\s*:": 'write "except Error as name:"',
    r"\braise\s+[\w.]+\s*,": 'write "raise Error(message)"',
    r"\blambda\s*\(|\bdef\s+\w+\((.*,\s*)?\(": "take one parameter, and unpack it in the body",
    r"<>": 'write "!=" for "<>"',
    r"`.+`": "write repr(...) for the backquotes",
    r"\b\d+L\b": 'drop the "L" after the number',
    r"(?<![\w.])0[0-7]*[1-7]\b": 'write "0o" before an octal number',
    r"\bur['\"]": 'drop the "u" before the string',
}
_PYTHON_2_MODULES = {
    "__builtin__": "builtins",
    "ConfigParser": "configparser",
    "cPickle": "pickle",
    "cStringIO": "io",
    "Queue": "queue",
    "StringIO": "io",
    "urllib2": "urllib.request",
}
_PYTHON_2_BUILTINS = {
    "basestring": "str",
    "file": "open",
    "long": "int",
    "reduce": "functools.reduce",
    "unicode": "str",
    "xrange": "range",
}
_PYTHON_2_METHODS = {
    "has_key": "key in mapping",
    "iteritems": "items()",
    "iterkeys": "keys()",
    "itervalues": "values()",
}
_PYTHON_2_TYPE_ERRORS = {
    r"'(numpy\.)?float\d*' object cannot be interpreted as an integer|indices must be int"
    r"|a single integer, got '\d+\.\d+'|^only integers, slices": (
        'if it comes from "/", which rounded down in Python 2, write "//"'
    ),
    r"'(dict_\w+|map|zip|filter|range)' object (is not subscr|does not support item)"
    r"|for \+: '(dict_\w+|map|zip|filter|range)' and": (
        "Python 2 made a list here, so wrap it in list(...)"
    ),
    r"load\(\) missing 1 required positional argument: 'Loader'": "write yaml.safe_load(...)",
}


def syntax_advice(error: SyntaxError) -> str:
    if isinstance(error, TabError):
        return "Python 3 does not mix tabs and spaces as Python 2 did; indent with spaces"
    for form, fix in _PYTHON_2_FORMS.items():
        if re.search(form, error.text or ""):
            return f"this is Python 2 syntax, and Grouphead runs Python 3: {fix}"
    return "correct that line"


def advice(error: BaseException, file: str) -> str | None:
    """The fix for an error that arose in `file`, if it is of a known kind."""
    match error:
        case MemoryError():
            return f"memory ran out on this line; check the sizes there, or use {SMALLER_SHARDS}"
        case ModuleNotFoundError():
            return _module_advice(error.name or "", Path(file))
        case SyntaxError() if error.filename and Path(error.filename).is_file():
            return syntax_advice(error)
        case NameError(name=name) if name in _PYTHON_2_BUILTINS:
            return f'"{name}" is Python 2; write "{_PYTHON_2_BUILTINS[name]}"'
        case AttributeError(name=name) if name in _PYTHON_2_METHODS:
            return f'"{name}" is Python 2; write "{_PYTHON_2_METHODS[name]}"'
        case TypeError() | IndexError():
            known = _PYTHON_2_TYPE_ERRORS.items()
            return next((fix for text, fix in known if re.search(text, str(error))), None)
    return None


def _module_advice(module: str, importer: Path) -> str:
    if renamed := _PYTHON_2_MODULES.get(module):
        return f'that is its name in Python 2, so import "{renamed}"'
    if module.startswith("caffe."):
        return "Grouphead's pycaffe has io, proto, net_spec, coord_map, draw and classifier"
    if module.isidentifier() and importer.with_name(f"{module}.py").is_file():
        return f'only Python 2 looks inside the package, so write "from . import {module}"'
    return "install it, or put it beside the job file"
