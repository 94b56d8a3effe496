"""Whatever a stand-in accepts, the real library accepts: names, arguments and constants."""

import enum
import inspect
import pkgutil
import re

import pytest

from grouphead.backends.cuda.libraries import load_nccl
from tests.emulator import installation, machine

pytestmark = pytest.mark.nvidia

MODULES = (
    "cuda.pathfinder",
    "cudnn",
    "cupy",
    "cupy.cuda",
    *(f"cupy.cuda.{name}" for name in ("cublas", "driver", "graph", "memory", "nccl", "runtime")),
    "cupy.cuda.compiler",
    "cupy.random",
    "pynvml",
)


def is_offered(owner, name, member):
    """Whether a name is there for users, and not just imported by the stand-in for itself."""
    if name.startswith("_") or inspect.ismodule(member):
        return name in ("__init__", "__call__")
    if inspect.isclass(owner) or hasattr(owner, "__all__"):
        return True
    if isinstance(member, int):
        return not hasattr(machine, name)
    return getattr(member, "__module__", None) == owner.__name__


def members(path, owner, real):
    """Each thing that a stand-in offers, with its path and its real counterpart."""
    for name, member in vars(owner).items():
        if not is_offered(owner, name, member):
            continue
        assert hasattr(real, name), f"the real {path} has no {name}"
        counterpart = real if name == "__init__" else getattr(real, name)
        yield f"{path}.{name}", member, counterpart
        if inspect.isclass(member) and issubclass(member, enum.Enum):
            assert set(member.__members__) <= set(counterpart.__members__)
        elif inspect.isclass(member) and member is not counterpart:
            yield from members(f"{path}.{name}", member, counterpart)


def parameters(function):
    """The names of the parameters, in order, and those that must be given."""
    texts = [text for text in declarations(function) if text.strip(" */\\")]
    is_required = {re.split("[:=]", text)[0].split()[-1]: "=" not in text for text in texts}
    names = [name for name in is_required if name != "self"]
    return names, {name for name in names if is_required[name] and not name.startswith("*")}


def declarations(function):
    """Cython and pybind11 often keep a signature only in the docstring, with types of their own."""
    try:
        return [
            each.name + "=" * (each.default is not each.empty)
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            else str(each)
            for each in inspect.signature(function).parameters.values()
        ]
    except ValueError:
        holder = function.__init__ if "pybind11" in str(type(function)) else function
        line = re.search(r"^(?:1\. )?[\w.]+\((?!\*args)(.*?)\)(?: ->|$)", holder.__doc__, re.M)
        text, found = line[1], True
        while found:
            text, found = re.subn(r"<[^<>]*>|\([^()]*\)|\[[^][]*\]", "", text)
        return text.split(",")


def disagreement(stand_in, real):
    own = [each for each in inspect.signature(stand_in).parameters.values() if each.name != "self"]
    names, required = parameters(real)
    if names[:1] == ["*args"]:
        return None
    for place, each in enumerate(own):
        if each.kind is each.POSITIONAL_ONLY:
            required = required - set(names[place : place + 1])
        elif each.kind is each.POSITIONAL_OR_KEYWORD and names[place : place + 1] != [each.name]:
            return f"argument {place} is not {each.name}, in {names}"
        elif each.kind is each.KEYWORD_ONLY and not {each.name, "**kwargs"} & set(names):
            return f"there is no {each.name}, in {names}"
        elif each.kind is each.VAR_POSITIONAL:
            return None
    optional = required - {each.name for each in own if each.default is each.empty}
    return f"{optional} must be given" if optional else None


@pytest.fixture(scope="module")
def pairs():
    load_nccl()
    real = {name: pkgutil.resolve_name(name) for name in MODULES}
    with installation.installed():
        stand_ins = {name: pkgutil.resolve_name(name) for name in MODULES}
    return [pair for name in MODULES for pair in members(name, stand_ins[name], real[name])]


def test_constants_are_the_real_ones(pairs):
    constants = {path: (own, real) for path, own, real in pairs if isinstance(own, int)}
    assert {"cupy.cuda.nccl.NCCL_FLOAT32", "cupy.cuda.cublas.CUBLAS_OP_T"} <= set(constants)
    assert {path: pair for path, pair in constants.items() if pair[0] != pair[1]} == {}


def test_signatures_are_part_of_the_real_ones(pairs):
    found = {path: disagreement(own, real) for path, own, real in pairs if inspect.isfunction(own)}
    assert {"cudnn.pygraph.conv_wgrad", "cupy.cuda.Stream.__init__", "cupy.ndarray.get"} <= set(
        found
    )
    assert {path: why for path, why in found.items() if why} == {}


def test_a_disagreement_would_be_noticed(pairs):
    [real] = [real for path, _, real in pairs if path == "cudnn.set_stream"]
    assert disagreement(lambda stream, handle: None, real).startswith("argument 0 is not stream")
    assert disagreement(lambda handle, stream=0: None, real) == "{'stream'} must be given"
