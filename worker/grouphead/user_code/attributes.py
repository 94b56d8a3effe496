"""Finds, in a layer's source, the attributes in which it may learn.

Such an attribute is updated from its own last value, is never made afresh in a pass, and goes into
a blob. A cache from forward for backward fails the second test, and a total for a log the third.
"""

import ast
import inspect
import textwrap
import threading
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType

_HOOKS = ("reshape", "forward", "backward", "forward_gpu", "backward_gpu")
_ARRAYS = ("data", "diff", "device_data", "device_diff")
_BLOBS = "a blob"

_parsing = threading.Lock()
"""Python 3.11's parser raises a SystemError if two threads are inside it."""


def syntax_of(function: FunctionType) -> ast.AST:
    with _parsing:
        return ast.parse(textwrap.dedent(inspect.getsource(function)))


def carried_attributes(layer_class: type) -> list[str]:
    flows = _Flows(layer_class)
    return sorted(
        name.removeprefix("self.")
        for name in flows.behind({_BLOBS})
        if name.startswith("self.")
        and name in flows.behind({name})
        and all(name in each | flows.behind(each) for each in flows.replacements[name])
    )


class _Flows:
    """What each variable is computed from, in any order, in the methods that a pass may call."""

    def __init__(self, layer_class: type) -> None:
        self.sources: defaultdict[str, set[str]] = defaultdict(set)
        self.replacements: defaultdict[str, list[set[str]]] = defaultdict(list)
        self._aliases: dict[str, str] = {}
        methods = list(_HOOKS)
        for self._method in methods:
            for tree in _definitions(layer_class, self._method):
                self._visit(tree, set())
                called = (each for each in ast.walk(tree) if isinstance(each, ast.Attribute))
                methods += {each.attr for each in called}.difference(methods)

    def behind(self, names: set[str]) -> set[str]:
        found: set[str] = set()
        while names := set().union(*(self.sources[name] for name in names)) - found:
            found |= names
        return found

    def _visit(self, node: ast.AST, tested: set[str]) -> None:
        """What is set only after it has been `tested` is set once, and not in each pass."""
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, self._read(value), tested)
                    self._alias(target, value)
            case ast.AugAssign(target=target, value=value):
                name = self._written(target)
                self.sources[name] |= {name} | self._read(value)
            case ast.For(target=target, iter=value):
                self._assign(target, self._read(value), tested)
                self._alias(target, value)
            case ast.Return(value=ast.expr() as value):
                self.sources[f"self.{self._method}"] |= self._read(value)
            case ast.Call(func=ast.Attribute(value=target, attr="fill")):
                self._assign(target, set(), tested)
            case ast.Call(args=arguments, keywords=keywords):
                for target in (each.value for each in keywords if each.arg == "out"):
                    self._assign(target, set().union(*map(self._read, arguments)), tested)
            case ast.If(test=test):
                quoted = (each.value for each in ast.walk(test) if isinstance(each, ast.Constant))
                tested = tested | self._read(test) | {f"self.{each!s}" for each in quoted}
        for child in ast.iter_child_nodes(node):
            self._visit(child, tested)

    def _assign(self, target: ast.expr, sources: set[str], tested: set[str]) -> None:
        for each in target.elts if isinstance(target, ast.Tuple) else [target]:
            name = self._name(each) if isinstance(each, ast.Name) else self._written(each)
            self.sources[name] |= sources
            if name not in tested:
                self.replacements[name].append(sources)

    def _alias(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name) and isinstance(value, ast.Attribute | ast.Subscript):
            self._aliases[self._name(target)] = self._written(value)

    def _written(self, target: ast.expr) -> str:
        while isinstance(target, ast.Subscript | ast.Attribute) and not self._name(target):
            if getattr(target, "attr", "") in _ARRAYS:
                return _BLOBS
            target = target.value
        return self._aliases.get(self._name(target), self._name(target))

    def _read(self, value: ast.AST) -> set[str]:
        if name := self._name(value):
            return {name}
        if getattr(value, "attr", "") in ("shape", "size", "dtype"):
            return set()
        return set().union(*map(self._read, ast.iter_child_nodes(value)))

    def _name(self, node: ast.AST) -> str:
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                return f"self.{name}"
            case ast.Name(id=name):
                return f"{self._method}: {name}"
        return ""


def _definitions(layer_class: type, method: str) -> Iterator[ast.AST]:
    for base in layer_class.__mro__:
        if inspect.isfunction(function := vars(base).get(method)):
            try:
                yield syntax_of(function)
            except (OSError, SyntaxError):
                continue  # It has no source of its own, as in an interactive session.
